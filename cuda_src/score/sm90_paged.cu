// Indexer scores of a paged cache on Hopper, and with them the histogram of each row.
//
// Each warpgroup has a producer warp of its own, which has TMA copy runs of neighbouring keys, a
// page or a candidate block at a time, into a ring in shared memory. Those copies start while the
// heads are still being loaded, and go on from one sequence to the next. The tensor cores read the
// keys in the ring, unless those must first be converted.
#include "score/counting.cuh"
#include "score/paged_schedule.cuh"
#include "score/sm90_products.cuh"
#include "score/unit_heads.cuh"

constexpr u32 kWarpgroups = WARPGROUPS, kConsumers = 128 * kWarpgroups,
              kThreads = kConsumers + 32 * kWarpgroups;
constexpr u32 kTileShift = 6, kTileKeys = 1 << kTileShift, kStride = kWarpgroups * kTileKeys;
constexpr u32 kStages = STAGES, kMostRuns = 16;
// The tiles that a block scores in the time that it takes to change units. On an H100, a step of
// 8 x 8000 takes 10.5 microseconds, and 11.3 with 0.
constexpr u32 kStartTiles = 6;
constexpr u32 kEarlyKeys = 128;  // that a block prefetches; 64 x 8000 takes 30.4, and 31.2 with 0
static_assert(kTileKeys == 4 * kWarpKeys);

// What comes with a tile of keys. A warp releases a stage once its products are done, but an
// arrival does not wait for the warp's loads. So notes last for two laps: by the next release, the
// warp has stored the scores that depend on them.
struct alignas(16) Notes {
  u8 scales[kTileKeys * greater(kScales, 4u)];
  Place runs[kMostRuns];  // of the first key of each
};

struct Shared {
  SwizzledKeys keys[kWarpgroups][kStages];
  Notes notes[kWarpgroups][2 * kStages];
  Ring<kStages> rings[kWarpgroups];
  PagedSchedule<kConsumers, kTileKeys, kStartTiles> schedule;
};
static_assert(sizeof(Shared) <= FIXED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// The parameters, with constants in place of those that `_is_usual` in _score/gpu.py has checked.
// That layout is DeepSeek's, as the engines keep it. The compiler then drops a third of the
// instructions, and a step of 8 x 8000 takes 9.5 microseconds on an H100, not 10.2.
DEVICE ScoreParams with_constants(ScoreParams p) {
  p.sequence_units = 1, p.heads = p.padded_heads = HEAD_STEP, p.dimensions = KEY_BYTES;
  p.page_keys = kTileKeys, p.page_fraction = ~0u / kTileKeys, p.run_shift = kTileShift;
  p.end.item_size = p.weights.item_size = p.scale.item_size = 4, p.table_rows.item_size = 0;
  p.weights.strides[2] = p.scale.strides[1] = p.table.strides[1] = 4;
  p.q.strides[2] = p.k.strides[1] = KEY_BYTES, p.q.strides[3] = 1;
  if constexpr (ONE_QUERY) p.queries = p.unit_queries = 1, p.causal = false;
  p.rebase_mask = 0;  // every window starts at 0
  return p;
}

// Has L2 fetch the first lines of the tables. It needs no lengths, and so travels beside them.
// A step of 8 x 8000 whose tables are in L2 already takes 10.5 microseconds, and 10.3 without this.
DEVICE void prefetch_tables(const ScoreParams& p) {
  constexpr u32 kMostLines = 1024, kMostEntries = 2560;  // in all, and of one table
  const u32 number = ptx::block() + lane() * ptx::blocks(), entry = number / p.sequences * 32;
  const u32 entries = lesser(p.page_of(p.columns), kMostEntries);
  if (number < kMostLines && entry < entries && !p.table_rows) {
    ptx::prefetch_line(p.table.at<u8>(number % p.sequences, entry));
  }
}

// Has L2 fetch the keys at the start of each sequence. That needs no schedule, and so keeps the
// memory busy while the schedule is made.
DEVICE void prefetch_keys(const ScoreParams& p) {
  const u32 number = ptx::block() + lane() * ptx::blocks(), sequence = number % p.sequences;
  const u32 column = number / p.sequences << p.run_shift;
  if (p.has_candidates() || lane() << p.run_shift >= kEarlyKeys) return;
  const Place place = Locator(p, sequence, 0, {0, p.columns})(column);
  if (!window_of(p, sequence, p.queries - 1).holds(column) || !place.exists(p)) return;
  const auto prefetch = [&](const Strided<3>& array) {
    ptx::prefetch(array.at<Vec>(place.page, place.key(p)),
                  (u32(array.strides[1]) << p.run_shift) / sizeof(Vec));
  };
  prefetch(p.k);
  if (p.scale) prefetch(p.scale);
}

// A lane has one run, so the warp looks up several of its tiles at once: a batch. A stage is full
// once the lane of each of its runs has arrived.
class Producer {
 public:
  DEVICE Producer(const ScoreParams& p, u32 group) : p_(p), group_(group) {
    const u32 runs_shift = kTileShift - p.run_shift;
    span_ = kStride * 32 >> runs_shift;
    ahead_ = ptx::computed_now((lane() >> runs_shift) * kStride);
    run_ = lane() & ((1 << runs_shift) - 1), key_ = ptx::computed_now(run_ << p.run_shift);
    scale_bytes_ = p.scale.strides[1];
  }

  DEVICE void copy_keys(const TensorMap* key_map) {
    const u64 policy = ptx::cache_policy(p_.reads_keys_once());
    items_ = shared().schedule.count();
    next_item();
    look_up();
#pragma unroll 1
    for (u32 turn = 0; item_.first < item_.stop;) {
      const Place place = next_;
      const u32 columns = lesser(span_, item_.stop - item_.first);
      const u8* scales = p_.scale.at<u8>(place.page, place.key(p_));
      u32 at = 0;
#pragma unroll 1
      do {
        Notes& notes = shared().notes[group_][turn % (2 * kStages)];
        u64* full = shared().rings[group_].await_empty(turn);
        if (at == ahead_) {
          if (place.exists(p_)) {
#pragma unroll
            for (u32 slab = 0; slab < kSlabs; ++slab) {
              ptx::tma_load(shared().keys[group_][turn % kStages].slabs[slab][key_], key_map,
                            128 * slab, place.key(p_), place.page, full, p_.reads_keys_once());
            }
            if (scale_bytes_) {
              ptx::copy_bulk(notes.scales + key_ * scale_bytes_, scales,
                             scale_bytes_ << p_.run_shift, full, policy);
            }
          }
          notes.runs[run_] = place;
          const u32 bytes = (128 * kSlabs + scale_bytes_) << p_.run_shift;
          ptx::mbarrier_expect(full, place.exists(p_) ? bytes : 0);
        }
        ptx::sync_warp();  // or a lane could get a lap ahead, and mistake the ring's phase
        if (at == 0) {
          if ((item_.first += span_) >= item_.stop) next_item();
          look_up();
        }
      } while (++turn, (at += kStride) < columns);
    }
  }

 private:
  // The next one that has a tile for this warpgroup, from that tile on; or an empty one.
  DEVICE void next_item() {
#pragma unroll 1
    do {
      item_ = shared().schedule.item(number_);
      item_.first += group_ * kTileKeys;
      if (number_++ >= items_) item_.first = item_.stop;
    } while (item_.first >= item_.stop && number_ < items_);
  }

  DEVICE void look_up() {
    if (item_.first >= item_.stop) return;
    next_ = Locator(p_, item_.sequence, item_.query, item_.live(p_))(item_.first + ahead_ + key_);
  }

  const ScoreParams& p_;
  const u32 group_;
  u32 span_;   // the columns that the whole block looks up at once
  u32 ahead_;  // from a batch's first tile to this lane's
  u32 run_, key_, scale_bytes_;
  u32 items_, number_ = 0;
  Item item_;
  Place next_;
};

// Calls use(the keys as the tensor cores take them, the scale of this lane's own `key`).
template <class Use>
DEVICE void use_tile(const ScoreParams& p, u32 stage, const Notes& notes, u32 key, Use use) {
  if constexpr (kKeysInPlace) {
    const u64 keys = ptx::matrix(shared().keys);
    use(ptx::moved(keys, stage * (sizeof(SwizzledKeys) / sizeof(Vec))),
        p.scale ? reinterpret_cast<const float*>(notes.scales)[key] : 1);
  } else {
    RawKeys raw;
    raw.read(p, shared().keys[stage / kStages][stage % kStages], notes.scales, key - lane_key());
    Fragments fragments;
    raw.to_fragments(fragments);
    use(fragments, raw.scale());
  }
}

DEVICE void consume(const ScoreParams& p, u32 group) {
  const auto sync = [] { ptx::sync_warps(kConsuming, kConsumers); };
  const Counting<kConsumers> counting(p);
  const u32 key = ptx::opaque(warp() % 4 * kWarpKeys + lane_key());
  Ring<kStages>& ring = shared().rings[group];
  u32 turn = 0;
#pragma unroll 1
  for (u32 number = 0; number < shared().schedule.count(); ++number) {
    const Item item = shared().schedule.item(number);
    const UnitHeads<WarpgroupProducts> heads(p, item);
    heads.load<kConsumers / 32>(sync);
#pragma unroll 1
    for (u32 first = item.first + group * kTileKeys; first < item.stop; first += kStride, ++turn) {
      const Notes& notes = shared().notes[group][turn % (2 * kStages)];
      ring.await_full(turn % kStages, turn / kStages % 2);
      const u32 slot = first + key;
      Place place = notes.runs[key >> p.run_shift];
      place.column = p.has_candidates() ? place.column | key & ((1 << p.run_shift) - 1) : slot;
      use_tile(p, group * kStages + turn % kStages, notes, key, [&](const auto& keys, float scale) {
        heads.score(
            keys, slot, place, scale, [&] { ring.release_by_thread(turn % kStages); },
            [&](u32 query, const QueryRow& row, float score) {
              if (!p.has_candidates())
                counting.put(query, row.scores, slot, row.window.holds(slot), score);
            });
      });
    }
    counting.flush(item, sync);
  }
}

// TMA takes its map from the kernel's own parameters, and not from a copy.
DEVICE void score_pages(const ScoreParams& p, const TensorMap* key_map) {
  ptx::check_shared_memory();
  const u32 warp_number = uniform(warp());
  const bool produces = warp_number >= kConsumers / 32;
  const u32 group = produces ? warp_number - kConsumers / 32 : warp_number / 4;
  if (produces && group == 0) {
    if (lane() == 0) ptx::prefetch_map(key_map);
    if (lane() < kWarpgroups) shared().rings[lane()].open(kTileKeys >> p.run_shift, 128);
  }
  if (produces && group == 1) prefetch_tables(p);
  await_inputs();
  const u32 units = p.sequences * p.sequence_units, planners = units <= 32 ? 32 : kThreads - 32;
  const u32 length = shared().schedule.unit_length(p);
  if (!produces) {
    if (const u32 head = kConsumers - 1 - ptx::thread(); head < p.heads) {
#pragma unroll 1
      for (u32 unit = ptx::block(); unit < units; unit += ptx::blocks()) {
        prefetch_head(p, Item::of_unit(p, unit), head);
      }
    }
    if (group == 1 || group == 2) Counting<kConsumers>(p).clear<256>();
  }
  if (32 * warp_number < planners) shared().schedule.make(p, length, planners);
  // The warp that prefetches keys hears of the schedule apart, so that no other waits for its
  // loads. The others must all wait in one instruction, which is the only way that PTX defines.
  const bool prefetches = warp_number == kThreads / 32 - 1;
  if (!prefetches) ptx::sync_warps(kScheduling, kThreads - 32);
  if (produces) {
    if (prefetches) prefetch_keys(p), ptx::sync_warps(kRelayed, 64);
    Producer(p, group).copy_keys(key_map);
  } else {
    if (warp_number == kConsumers / 32 - 2) ptx::arrive_warps(kRelayed, 64);
    consume(p, group);
  }
  note_windows(p);
}

// The bound of 1024 threads leaves registers for a block of the select. Other keys need them all.
BOUNDED_KERNEL(sm90_paged, ScoreParams, kKeysInPlace&& kSlabs <= 2 ? 1024 : kThreads, 1) {
  if constexpr (USUAL) {
    score_pages(with_constants(p), &p.key_map);
  } else if (!is_idle(p.needed)) {
    score_pages(p, &p.key_map);
  }
}
