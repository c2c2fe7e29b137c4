// The ways to select from a row. A kernel is the one that METHOD names, with its own epilogue.
#pragma once

#include "topk/long_rows.cuh"
#include "topk/short_rows.cuh"

#if FIXED_THREADS
#include "topk/binned_rows.cuh"
#include "topk/ragged_rows.cuh"
#endif

#define SELECTING_KERNEL(name, Params) \
  BOUNDED_KERNEL(name, Params, FIXED_THREADS ? FIXED_THREADS : 1024, RESIDENT)
