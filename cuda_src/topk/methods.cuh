// The ways to select from a row. A kernel is the one that METHOD names, with its own epilogue.
#pragma once

#include "topk/long_rows.cuh"
#include "topk/ragged_rows.cuh"
#include "topk/short_rows.cuh"
