// The ways to select from a row. A kernel is the one that METHOD names, with its own epilogue.
#pragma once

#include "topk/long_rows.cuh"
#include "topk/short_rows.cuh"

#if FIXED_THREADS
#include "topk/binned_rows.cuh"
#include "topk/ragged_rows.cuh"
#endif
#if COUNTED
#include "topk/counted_rows.cuh"
#endif

// The bound of 640 threads leaves a thread 48 registers, so that a block fits beside the scorer's.
#define SELECTING_KERNEL(name, Params) \
  BOUNDED_KERNEL(name, Params, COUNTED ? 640 : FIXED_THREADS ? FIXED_THREADS : 1024, RESIDENT)
