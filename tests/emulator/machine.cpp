// Runs a grid on one CPU thread, a cluster at a time, with a fiber for each GPU thread.
//
// A fiber runs until it has to wait. The scheduler picks a warp at random and lets it get as far
// ahead as the barriers allow, which is the order most likely to expose a missing one. In every
// other cluster it does the same for a whole block.
#include "machine.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

namespace machine {

Position here;

// Global memory that a kernel may touch: `rows` runs of `bytes`, `stride` apart.
struct Region {
  int64_t address, rows, stride, bytes, writable;
};

struct Launch {
  void (*kernel)(const void* params);
  const void* params;
  const Region* regions;
  int64_t region_count, blocks, threads, cluster, shared_bytes, seed;
  int64_t bytes_read;  // a result, as is the next
  char error[256];
};

namespace {

constexpr unsigned kMaxBlocks = 16, kMaxThreads = 1024;
constexpr size_t kStackBytes = 32 << 10, kSharedBytes = 256 << 10, kGuardBytes = 1 << 20;
constexpr int kSecondsAllowed = 60;

enum Wait { kBlock, kWarp, kCluster, kMbarrier, kDone, kWaits };

struct Fiber {
  jmp_buf start, resume;
  bool created, running, awaited, arrived;
  Wait wait;
};

struct Warp {
  unsigned ready, arrived, turn, values[2][32];
};

struct Block {
  unsigned char* shared;
  unsigned arrived, done;
};

struct Mbarrier {
  int32_t missing;
  uint16_t delivery;
  uint8_t expected, open;
};
constexpr uint8_t kOpen = 0xa5;

Launch* launch;
Fiber fibers[kMaxBlocks * kMaxThreads];
Warp warps[kMaxBlocks * kMaxThreads / 32];
Block blocks[kMaxBlocks];
unsigned current, cluster_arrivals;
std::vector<unsigned> ready_warps;
std::mt19937 noise;
jmp_buf scheduler, failure;

unsigned char* map(size_t bytes, int protection) {
  void* memory =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("the emulator is out of memory");
  return static_cast<unsigned char*>(memory);
}

void yield(Wait wait) {
  fibers[current].wait = wait;
  if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

// Wakes those of the fibers [first, first + count) that wait for `wait`.
void wake(unsigned first, unsigned count, Wait wait) {
  for (unsigned f = first; f < first + count; ++f) {
    if (fibers[f].wait != wait) continue;
    fibers[f].wait = kWaits;
    if (!warps[f / 32].ready) ready_warps.push_back(f / 32);
    warps[f / 32].ready |= 1u << f % 32;
  }
}

// Counts the running fiber in at a barrier of `count` fibers, and waits for the rest.
void meet(unsigned& arrived, unsigned count, Wait wait) {
  fibers[current].wait = wait;
  if (++arrived < count) return yield(wait);
  arrived = 0;
  wake(current / count * count, count, wait);
  yield(kWaits);
}

// A fiber's stack is set up once; each later kernel re-enters it at `start`.
void fiber_main() {
  if (!_setjmp(fibers[current].start)) _longjmp(scheduler, 1);
  launch->kernel(launch->params);
  ++blocks[here.rank].done;
  if (!fibers[current].arrived) cluster_arrive();  // the barrier does not wait for one that left
  yield(kDone);
}

void run(unsigned f) {
  current = f;
  here.thread = f % here.threads;
  here.rank = f / here.threads;
  here.block = here.cluster * launch->cluster + here.rank;
  here.shared = blocks[here.rank].shared;
  if (!fibers[f].created) {
    fibers[f].created = true;
    static unsigned char* stacks =
        map(kStackBytes * kMaxBlocks * kMaxThreads, PROT_READ | PROT_WRITE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + kStackBytes * f, 0, kStackBytes};
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  if (_setjmp(scheduler)) return;
  if (fibers[f].running) _longjmp(fibers[f].resume, 1);
  fibers[f].running = true;
  _longjmp(fibers[f].start, 1);
}

// A block's shared memory starts as noise, and ends where unmapped pages begin.
unsigned char* fresh_shared(unsigned rank) {
  static unsigned char* ends[kMaxBlocks];
  if (!ends[rank]) {
    unsigned char* start = map(kSharedBytes + 2 * kGuardBytes, PROT_NONE) + kGuardBytes;
    mprotect(start, kSharedBytes, PROT_READ | PROT_WRITE);
    ends[rank] = start + kSharedBytes;
  }
  unsigned char* shared = ends[rank] - launch->shared_bytes;
  for (auto* word = reinterpret_cast<uint32_t*>(shared); word < (void*)ends[rank]; ++word)
    *word = noise();
  return shared;
}

void run_cluster() {
  const unsigned count = launch->cluster * here.threads;
  cluster_arrivals = 0;
  ready_warps.clear();
  for (unsigned b = 0; b < launch->cluster; ++b) blocks[b] = {fresh_shared(b), 0, 0};
  for (unsigned f = 0; f < count; ++f) {
    fibers[f].running = fibers[f].awaited = fibers[f].arrived = false;
    fibers[f].wait = kBlock;
    warps[f / 32].ready = warps[f / 32].arrived = 0;
  }
  wake(0, count, kBlock);
  const bool one_block_races = noise() % 2;
  while (!ready_warps.empty()) {
    std::swap(ready_warps[noise() % ready_warps.size()], ready_warps.back());
    for (unsigned& w : ready_warps) {
      if (one_block_races && 32 * w / here.threads == here.rank) std::swap(w, ready_warps.back());
    }
    const unsigned w = ready_warps.back();
    ready_warps.pop_back();
    while (warps[w].ready) {
      const unsigned first = noise() % 32, step = noise() | 1;
      for (unsigned i = 0; i < 32; ++i) {
        const unsigned lane = (first + i * step) % 32;
        if (!(warps[w].ready >> lane & 1)) continue;
        warps[w].ready ^= 1u << lane;
        run(32 * w + lane);
      }
    }
  }
  unsigned waiting[kWaits + 1] = {};
  for (unsigned f = 0; f < count; ++f) ++waiting[fibers[f].wait];
  if (waiting[kDone] < count) {
    fail(
        "deadlock: %u threads wait for their block, %u for their warp, %u for their cluster, %u "
        "at an mbarrier",
        waiting[kBlock], waiting[kWarp], waiting[kCluster], waiting[kMbarrier]);
  }
}

template <class T>
T* in_block(unsigned rank, void* own) {
  return reinterpret_cast<T*>(blocks[rank].shared +
                              (static_cast<unsigned char*>(own) - here.shared));
}

Mbarrier& mbarrier_in(unsigned rank, void* own) {
  Mbarrier& mbarrier = *in_block<Mbarrier>(rank, own);
  if (mbarrier.open != kOpen) fail("block %u has not opened its mbarrier", rank);
  return mbarrier;
}

void count_bytes(unsigned rank, Mbarrier& mbarrier, int bytes) {
  mbarrier.missing -= bytes;
  if (mbarrier.missing || !mbarrier.expected) return;
  mbarrier.expected = false;
  ++mbarrier.delivery;
  wake(rank * here.threads, here.threads, kMbarrier);
}

void on_signal(int number) {
  if (number == SIGVTALRM) fail("hang: still running after %d s", kSecondsAllowed);
  fail("out of bounds, or undefined behaviour: %s", strsignal(number));
}

}  // namespace

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->error, sizeof launch->error, format, arguments);
  va_end(arguments);
  _longjmp(failure, 1);
}

void sync_block() { meet(blocks[here.rank].arrived, here.threads, kBlock); }

const unsigned* exchange(unsigned value) {
  Warp& warp = warps[current / 32];
  if (warp.arrived == 0) warp.turn ^= 1;
  unsigned* values = warp.values[warp.turn];
  values[current % 32] = value;
  meet(warp.arrived, 32, kWarp);
  return values;
}

void cluster_arrive() {
  if (fibers[current].arrived) fail("a second arrival at the cluster's barrier");
  fibers[current].arrived = true;
  if (++cluster_arrivals == launch->cluster * here.threads) wake(0, cluster_arrivals, kCluster);
}

void cluster_wait() {
  if (!fibers[current].arrived) fail("a wait at the cluster's barrier before arriving");
  if (cluster_arrivals < launch->cluster * here.threads) yield(kCluster);
}

void mbarrier_init(void* mbarrier) { *static_cast<Mbarrier*>(mbarrier) = {0, 0, false, kOpen}; }

void mbarrier_expect(void* own, unsigned bytes) {
  Mbarrier& mbarrier = mbarrier_in(here.rank, own);
  mbarrier.expected = true;
  count_bytes(here.rank, mbarrier, -int(bytes));
}

void mbarrier_wait(void* own, unsigned delivery) {
  while (mbarrier_in(here.rank, own).delivery % 2 == delivery % 2) yield(kMbarrier);
}

void store_remote(unsigned rank, void* slot, const void* data, unsigned bytes, void* mbarrier) {
  if (rank >= launch->cluster || blocks[rank].done == here.threads)
    fail("a remote store to block %u, which is not there", rank);
  memcpy(in_block<void>(rank, slot), data, bytes);
  count_bytes(rank, mbarrier_in(rank, mbarrier), bytes);
}

void pdl_wait() { fibers[current].awaited = true; }

void check(const void* pointer, unsigned long bytes, unsigned alignment, Access access) {
  const int64_t address = reinterpret_cast<int64_t>(pointer);
  if (address % alignment) fail("a misaligned access of %lu bytes", bytes);
  if (access != Access::hint && !fibers[current].awaited)
    fail("an access before the previous kernel is done");
  if (access == Access::read) launch->bytes_read += bytes;
  for (const Region* r = launch->regions; r < launch->regions + launch->region_count; ++r) {
    const int64_t at = address - r->address;
    if (at < 0 || (access == Access::write && !r->writable)) continue;
    const int64_t row = r->stride ? std::min(at / r->stride, r->rows - 1) : 0;
    if (at - row * r->stride + int64_t(bytes) <= r->bytes) return;
  }
  fail("out of bounds: thread %u of block %u %s %lu bytes outside its arrays", here.thread,
       here.block, access == Access::write ? "writes" : "reads", bytes);
}

extern "C" void emulate(Launch* what) {
  constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGVTALRM};
  static struct sigaction saved[NSIG];
  struct sigaction ours = {};
  ours.sa_handler = on_signal;
  ours.sa_flags = SA_NODEFER;
  for (int number : kSignals) sigaction(number, &ours, &saved[number]);
  const itimerval limit = {{}, {kSecondsAllowed, 0}}, off = {};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);

  launch = what;
  noise.seed(launch->seed);
  here.threads = launch->threads;
  here.blocks = launch->blocks;
  if (!_setjmp(failure)) {
    for (here.cluster = 0; here.cluster < launch->blocks / launch->cluster; ++here.cluster)
      run_cluster();
  }

  setitimer(ITIMER_VIRTUAL, &off, nullptr);
  for (int number : kSignals) sigaction(number, &saved[number], nullptr);
}

}  // namespace machine
