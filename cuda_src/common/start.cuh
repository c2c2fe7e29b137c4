// How a kernel follows the one ahead of it in the stream, with programmatic dependent launch (PDL).
#pragma once

#include "arch/sm90.cuh"

// Returns once the inputs are written, and lets the next kernel start. A kernel that runs `beside`
// the one ahead relies on that one's wait, and does not wait for it to end.
DEVICE void await_inputs(bool beside = false) {
  if (beside) {
    ptx::pdl_inherit_wait();
  } else {
    ptx::pdl_wait();
  }
  ptx::pdl_launch_dependents();
}
