// What a kernel's thread may ask of the emulated GPU.
#pragma once

namespace machine {

struct Position {
  unsigned thread, threads, block, blocks, cluster, rank;
  unsigned char* shared;
};

extern Position here;  // of the thread that is running

void sync_block();
// Waits for the warp's 32 lanes, and returns the value that each gave.
const unsigned* exchange(unsigned value);

void cluster_arrive();
void cluster_wait();
void mbarrier_init(void* mbarrier);
void mbarrier_expect(void* mbarrier, unsigned bytes);
void mbarrier_wait(void* mbarrier, unsigned delivery);
void store_remote(unsigned rank, void* slot, const void* data, unsigned bytes, void* mbarrier);

// A prefetch may come before the previous kernel is awaited; no other access may.
enum class Access { read, write, hint };
void check(const void* address, unsigned long bytes, unsigned alignment, Access access);
void pdl_wait();

[[noreturn]] void fail(const char* format, ...);

}  // namespace machine
