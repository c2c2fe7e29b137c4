// Indexer scores on Hopper's tensor cores, for many queries on contiguous keys.
//
// A producer feeds keys through a ring in shared memory. Each warpgroup multiplies them, 64 at a
// time, by its own set of heads, and while one weighs its products, the others keep the tensor
// cores busy. The weighing bounds the speed, so every other instruction in that loop counts.
#include "arch/sm90a.cuh"
#include "score/indexer.cuh"
#include "score/schedule.cuh"
#include "score/threshold.cuh"

constexpr u32 kWarpgroups = 4, kConsumers = 128 * kWarpgroups;
constexpr u32 kHeads = HEADS;  // of a query, with the padding
// A thread has the products of two keys and a quarter of a set's heads. Those are whole queries, or
// part of one, which spares most sums across lanes.
constexpr u32 kSetQueries = QUERIES / kWarpgroups, kSetHeads = kSetQueries * kHeads;
constexpr u32 kThreadHeads = kSetHeads / 4, kThreadQueries = divide_up(kSetQueries, 4);
constexpr u32 kThreadKeys = kSetQueries >= 4 ? 2 : 1;  // that it finishes
constexpr u32 kSlabs = divide_up(KEY_BYTES, 128), kSteps = KEY_BYTES / kSlabs / 32;
constexpr u32 kTileKeys = 64, kStageTiles = STAGE_KEYS / kTileKeys;
constexpr u32 kStages = 3;  // 2048 queries on 32K keys take 0.94 ms on an H100, and 1.00 ms with 2
constexpr u32 kCandidates = CANDIDATES;  // of a thread
constexpr u32 kAppends =
    greater(4u, (kThreadKeys * kThreadQueries));  // at most, between two checks
constexpr u32 kCheckTiles = lesser(kAppends / (kThreadKeys * kThreadQueries), kStageTiles);

struct alignas(8) Candidate {
  float score;
  u32 tag;  // its column, and in the top two bits, which of the thread's queries
};

struct Shared {
  alignas(1024) Vec keys[kStages][kSlabs][STAGE_KEYS][8];
  alignas(1024) Vec heads[kWarpgroups][kSlabs][kSetHeads][8];
  // Each thread's scores that passed a threshold. Listing them takes a trip to L2, so it is put
  // off.
  Candidate candidates[kThresholded ? kCandidates : 1][kConsumers];
  alignas(16) float weights[kWarpgroups][kSetHeads];
  float scales[2 * kStages][STAGE_KEYS];  // they last for two laps: see `consume`
  Ring<kStages> ring;
  Schedule<kConsumers + 128, kTileKeys, /* kStartTiles */ 3, /* kAtOnce */ 4,
           divide_up(QUERIES, 32)>
      schedule;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// One warp calls this, and copies the block's keys and their scales into the ring.
DEVICE void produce(const ScoreParams& p) {
  const u32 keys = p.keys();
  u32 turn = 0;
  shared().schedule.each_item(p, [&](const Item& item) {
#pragma unroll 1
    for (u32 column = item.first; column < item.stop; column += STAGE_KEYS, ++turn) {
      const u32 stage = turn % kStages;
      u64* full = shared().ring.await_empty(turn);
      float* scales = shared().scales[turn % (2 * kStages)];
      const u8* scale = p.scale.at<u8>(item.sequence, column + lane());
#pragma unroll 1
      for (u32 i = lane(); p.scale && i < lesser<u32>(STAGE_KEYS, keys - column); i += 32) {
        ptx::copy_float_async(&scales[i], reinterpret_cast<const float*>(scale));
        scale += 32 * p.scale.strides[1];
      }
      ptx::arrive_after_copies(full);
      if (lane() != 0) continue;
      ptx::mbarrier_expect(full, sizeof shared().keys[0]);
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        ptx::tma_load(shared().keys[stage][slab], &p.key_map, 128 * slab, column, item.sequence,
                      full, p.reads_keys_once());
      }
    }
  });
  ptx::await_copies();
}

// Eight lanes copy a head. Its row among the set's follows from how products fall to threads.
DEVICE void load_heads(const ScoreParams& p, u32 sequence, u32 first_query, u32 set) {
  const auto query_of = [&](u32 number) {
    return lesser(first_query + number / kHeads, p.queries - 1);
  };
  const u32 thread = ptx::thread() % 128;
  const PaddedHead padded(p, thread % kHeads, kHeads);
  const float weight = weight_at(p, sequence, query_of(thread), padded.head);
  if (thread < kSetHeads && query_of(thread) + QUERIES < p.queries) {  // the next unit, most likely
    const u32 query = query_of(thread) + QUERIES;
    for (u32 item = 0; item < p.dimensions; item += 128 / kOperandBytes) {
      ptx::prefetch_line(p.q.at<u8>(sequence, query, padded.head, item));
    }
    if (p.weights) ptx::prefetch_line(p.weights.at<u8>(sequence, query, padded.head));
  }
  ptx::sync_warps(set, 128);  // its products of the last item are done
#pragma unroll 1
  for (u32 i = 0; i < 32 && thread / 32 * 32 < kSetHeads; i += 4) {
    const u32 number = thread / 32 * 32 + i + lane() / 8, place = number % kThreadHeads;
    const u32 row = place / 2 * 8 + number / kThreadHeads * 2 + place % 2;
    const Vec* head =
        p.q.at<Vec>(sequence, query_of(number), ptx::from_lane(padded.head, number % 32));
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; ++slab) {
      const u32 piece = 8 * slab + lane() % 8;
      Vec* slot = &shared().heads[set][slab][row][(piece ^ row) % 8];
      if (piece * sizeof(Vec) < p.dimensions * kOperandBytes) {
        ptx::copy_vector_async(slot, head + piece);
      } else {
        *slot = Vec{};
      }
    }
  }
  if (thread < kSetHeads) shared().weights[set][thread] = weight * padded.share;
  ptx::await_copies();
  ptx::publish_shared();
  ptx::sync_warps(set, 128);
}

// This thread's first query in its set, and first key in a tile.
DEVICE u32 lane_query() { return lane() % 4 * kSetQueries / 4; }
DEVICE u32 lane_key() {
  return warp() % 4 * 16 + lane() / 4 + (kThreadKeys == 1 ? lane() % 2 * 8 : 0);
}
DEVICE bool is_twin() { return kSetQueries == 1 && lane() % 4 >= 2; }  // of a lane with its sums

// The chains advance side by side. One after another, they would compile to longer stalls.
DEVICE void weigh(const float (&dots)[2 * kThreadHeads], const float (&weights)[kThreadHeads],
                  float (&sums)[kThreadQueries][2]) {
  constexpr u32 kChain = Chains(kHeads).heads, kChains = kThreadHeads / kThreadQueries / kChain;
#pragma unroll
  for (u32 query = 0; query < kThreadQueries; ++query) {
    float chains[2][kChains] = {};
#pragma unroll
    for (u32 i = 0; i < 2 * kChains * kChain; ++i) {
      const u32 key = i % 2, chain = i / 2 % kChains;
      const u32 head = (query * kChains + chain) * kChain + i / 2 / kChains;
      chains[key][chain] += weights[head] * ptx::relu(dots[head / 2 * 4 + key * 2 + head % 2]);
    }
#pragma unroll
    for (u32 key = 0; key < 2; ++key) {
      float& sum = sums[query][key] = chains[key][0];
      if constexpr (kChains > 1) sum += chains[key][1];
      if constexpr (kChains > 2) sum += chains[key][2] + chains[key][3];
    }
  }
  if constexpr (kThreadKeys == 1) sums[0][0] = add_across(sums[0][0], sums[0][1], 1);
  if constexpr (kSetQueries == 1) sums[0][0] += ptx::across_lanes(sums[0][0], 2);
}

// An epilogue takes a thread's scores, a stage at a time. Store writes all of them to the scores'
// rows.
class Store {
 public:
  DEVICE Store(const ScoreParams& p, const Item& item, u32 query, u32 column) {
    const u32 sequence = item.sequence;
#pragma unroll
    for (u32 i = 0; i < kThreadQueries; ++i) {
      const Window window = is_twin() ? Window{} : window_of(p, sequence, query + i);
      rows_[i] = {scores_of(p, sequence, query + i, window) + column, column - window.from,
                  window.length()};
    }
  }

  DEVICE void prepare(u32, u32) const {}

  DEVICE void take(u32 query, u32 key, float score) const {
    const Row& row = rows_[query];
    if (row.place + key < row.length) row.scores[key] = score;
  }

  DEVICE void advance() {
    for_each(rows_, [](Row& row) { row.scores += STAGE_KEYS, row.place += STAGE_KEYS; });
  }

  DEVICE void finish() const {}

 private:
  struct Row {
    float* scores;
    u32 place, length;  // in the window, and of it
  } rows_[kThreadQueries];
};

// This epilogue appends each score that passes the threshold to its query's list. Only those scores
// are checked against the window.
//
// A warp that lists soon holds up the whole block. So all do it at the same stages, which come
// often enough that a thread's room seldom runs out in between.
class Filter {
 public:
  DEVICE Filter(const ScoreParams& p, const Item& item, u32 query, u32 column)
      : p_(p), query_(query), column_(column), next_(first()) {
    constexpr u32 kStageScores = kStageTiles * kThreadKeys * kThreadQueries;  // of a thread
    const u32 period =
        item.span.length() / p.capacity * (kCandidates - kAppends) / (2 * kStageScores);
    period_ = left_ = ptx::warp_min(greater(period, 1u));
#pragma unroll
    for (u32 i = 0; i < kThreadQueries; ++i) {
      if (window(i).length()) thresholds_[i] = threshold_of(p, query + i);
    }
  }

  // Lists the buffered candidates if they are due. It runs before each tile, when the products'
  // registers are free.
  DEVICE void prepare(u32 stage_column, u32 tile) {
    if (tile == 0) for_each(thresholds_, [&](Threshold& each) { each.reach(stage_column); });
    const bool due = tile == 0 && left_-- == 0;
    if (due) left_ = period_ - 1;
    const u32 full = ptx::shared_address(shared().candidates[kCandidates - kAppends + 1]);
    if (tile % kCheckTiles == 0 && ptx::ballot(due || next_ >= full)) finish();
  }

  DEVICE void take(u32 query, u32 key, float score) {
    ptx::append_if<sizeof shared().candidates[0]>(
        thresholds_[query].passes(flipped(score, p_.flip)), next_, score,
        column_ + key + (query << 30));
  }

  DEVICE void advance() { column_ += STAGE_KEYS; }

  DEVICE void finish() {
    const u32 held = (next_ - first()) / sizeof shared().candidates[0];
    next_ = first();
    Window windows[kThreadQueries];
    u32 slots[kThreadQueries] = {};
    const auto each_query = [&](auto f) {
#pragma unroll
      for (u32 i = 0; i < kThreadQueries; ++i) f(i);
    };
    const auto each_candidate = [&](auto f) {
#pragma unroll 1
      for (u32 at = 0; at < held; ++at) {
        const Candidate candidate = shared().candidates[at][ptx::thread()];
        each_query([&](u32 i) {
          if (const u32 column = candidate.tag ^ i << 30; windows[i].holds(column))
            f(i, candidate.score, column);
        });
      }
    };
    each_query([&](u32 i) { windows[i] = window(i); });
    each_candidate([&](u32 i, float, u32) { ++slots[i]; });
    each_query([&](u32 i) { slots[i] = slots[i] ? reserve(p_, query_ + i, slots[i]) : 0; });
    each_candidate(
        [&](u32 i, float score, u32 column) { list(p_, query_ + i, slots[i]++, score, column); });
  }

 private:
  DEVICE Window window(u32 i) const { return is_twin() ? Window{} : window_of(p_, 0, query_ + i); }
  static DEVICE u32 first() { return ptx::shared_address(&shared().candidates[0][ptx::thread()]); }

  const ScoreParams& p_;
  const u32 query_;
  u32 column_, next_;  // `next_` is a shared address
  u32 period_, left_;  // in stages
  Threshold thresholds_[kThreadQueries];
};

template <class Epilogue>
DEVICE void consume(const ScoreParams& p, u32 set) {
  u32 stage = 0, parity = 0;
  const auto next_stage = [&] {
    // Every thread arrives once a lap, so that racecheck sees its reads of the scales end. On an
    // H200, 4096 x 4096 takes 119.7 microseconds, and 121.3 if they do so at every stage.
    stage == 0 ? shared().ring.release_by_thread(stage) : shared().ring.release(stage, 32);
    if (++stage == kStages) stage = 0, parity ^= 1;
  };
  shared().schedule.each_item(p, [&](const Item& item) {
    const u32 first_query = item.query + set * kSetQueries;
    if (first_query >= p.queries) {
      for (u32 column = item.first; column < item.stop; column += STAGE_KEYS) {
        shared().ring.await_full(stage, parity), next_stage();
      }
      return;
    }
    Epilogue epilogue(p, item, first_query + lane_query(), item.first + lane_key());
    load_heads(p, item.sequence, first_query, set);
    float weights[kThreadHeads], dots[2 * kThreadHeads] = {};
#pragma unroll
    for (u32 i = 0; i < kThreadHeads; ++i)
      weights[i] = shared().weights[set][lane() % 4 * kThreadHeads + i];
    const u32 key = ptx::opaque(lane_key());
#pragma unroll 1
    for (u32 column = item.first; column < item.stop; column += STAGE_KEYS) {
      shared().ring.await_full(stage, parity);
      const u64 keys =
          ptx::moved(ptx::matrix(shared().keys), stage * (sizeof shared().keys[0] / sizeof(Vec)));
      const float* stage_scales =
          shared().scales[0] + ptx::computed_now((parity * kStages + stage) * STAGE_KEYS + key);
      const u32 left = item.stop - column;
#pragma unroll
      for (u32 tile = 0; tile < kStageTiles; ++tile) {
        if (tile > 0 && tile * kTileKeys >= left) break;
        epilogue.prepare(column, tile);
#pragma unroll
        for (u32 slab = 0; slab < kSlabs; ++slab) {
          ptx::multiply<kOperand, kSteps>(
              dots, ptx::moved(keys, 8 * (slab * STAGE_KEYS + tile * kTileKeys)),
              ptx::matrix(shared().heads[set][slab]), slab);
        }
        float scales[kThreadKeys], sums[kThreadQueries][2];
#pragma unroll
        for (u32 h = 0; h < kThreadKeys; ++h) {
          scales[h] = stage_scales[tile * kTileKeys + 8 * h];
        }
        ptx::await_products<0>(dots);
        weigh(dots, weights, sums);
#pragma unroll
        for (u32 i = 0; i < kThreadQueries * kThreadKeys; ++i) {
          const u32 query = i / kThreadKeys, h = i % kThreadKeys;
          epilogue.take(query, tile * kTileKeys + 8 * h, sums[query][h] * scales[h]);
        }
      }
      epilogue.advance();
      next_stage();
    }
    epilogue.finish();
  });
}

BOUNDED_KERNEL(sm90_indexer, ScoreParams, kConsumers + 128, 1) {
  if (is_idle(p.needed)) return;
  if (ptx::thread() == 0) {
    ptx::check_shared_memory();
    ptx::prefetch_map(&p.key_map);
    shared().ring.open(32 + 1, kConsumers);  // each lane's scales, and the keys
  }
  if (!p.scale && ptx::thread() < STAGE_KEYS) {
    for_each(shared().scales, [](auto& stage) { stage[ptx::thread()] = 1; });
  }
  await_inputs();
  shared().schedule.make(p);
  note_windows(p);

  const u32 warpgroup = ptx::warp_min(ptx::thread() / 128);
  if (warpgroup == kWarpgroups) {
    ptx::give_registers<32>();
    if (warp() % 4 == 0) produce(p);
  } else {
    ptx::take_registers<112>();
    if constexpr (kThresholded) {
      consume<Filter>(p, warpgroup);
    } else {
      consume<Store>(p, warpgroup);
    }
  }
}
