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

// Whether the launch may end at once, since its flag from score/survey_windows.cu says that it has
// no rows. A launch without a flag has waited for the survey in between. So this one can read its
// flag with no wait and let the next start first, and a series of idle launches overlaps.
DEVICE bool is_idle(const u8* needed) {
  if (!needed) return false;
  await_inputs(/* beside */ true);
  if (ptx::load(reinterpret_cast<const u32*>(needed))) return false;
  if (ptx::block() == 0) ptx::pdl_wait();  // this launch must end after the one ahead
  return true;
}
