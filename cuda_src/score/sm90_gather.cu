// gather.cuh with wgmma. The block is one warpgroup.
#include "score/gather.cuh"
#include "score/sm90_products.cuh"

BOUNDED_KERNEL(sm90_gather, ScoreParams, kThreads, RESIDENT) { gather<WarpgroupProducts>(p); }
