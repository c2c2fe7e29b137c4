// Sums and searches of probability mass over a whole row, for draws that reach beyond its top k.
//
// The row's first block asks questions. Every block of its cluster reads its own share again for
// each, mostly from L2, and answers with a sum for each of kBins bins.
#pragma once

#include "sample/mass.cuh"
#include "topk/cluster.cuh"

struct alignas(16) Question {
  enum Kind : u32 {
    counts,   // of the tokens whose keys start as `key` does, by their byte at `shift`
    weights,  // of the same
    masses,   // bin 0: of the tokens better than `key`; bin 1: of those weighing at least `least`
    none,     // there will be no more
  };

  Kind kind;
  u32 key, shift;
  u32 best_key;
  u64 least;
};

// A block's columns.
DEVICE Window share_of(const DrawParams& p, u32 rank) {
  const i64 each = divide_up(p.columns, p.plan.cluster);
  return Window::clamped(rank * each, (rank + 1) * each, p.columns);
}

DEVICE u32 key_at(const DrawParams& p, u32 column) {
  return Codec(true).key_at(p.input.at<Bits>(Team::whole_cluster(p).row) + column);
}

// Calls f(key) for this thread's part of its block's share, in no order.
template <class F>
DEVICE void each_key(const DrawParams& p, F f) {
  constexpr u32 kAtOnce = 4;  // vectors in flight
  const Window share = share_of(p, Team::whole_cluster(p).rank);
  const Bits* data = p.input.at<Bits>(Team::whole_cluster(p).row) + share.from;
  const u32 lead =
      lesser(u32(-reinterpret_cast<u64>(data) % sizeof(Vec) / sizeof(Bits)), share.length());
  const u32 vectors = (share.length() - lead) / kPerVector, thread = ptx::thread();
  if (thread < share.length() - vectors * kPerVector) {
    f(key_at(p, share.from + (thread < lead ? thread : thread + vectors * kPerVector)));
  }
#pragma unroll 1
  for (u32 first = thread; first < vectors; first += kAtOnce * ptx::threads()) {
    Vec raw[kAtOnce];
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      const u32 at = lesser(first + i * ptx::threads(), vectors - 1);
      raw[i] = ptx::load_vector(reinterpret_cast<const Vec*>(data + lead) + at);
    }
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      if (first + i * ptx::threads() >= vectors) break;
      for_each(raw[i].word, [&](u32 word) {
        const u32 keys = Codec(true).keys(word);
        f(keys & kAbsent);
        if (kPerWord == 2) f(keys >> 16);
      });
    }
  }
}

// It takes the place of the sort's counters. deepselect_cupy/_sample/plan.py knows its size.
struct MassMemory {
  static constexpr u32 kCopies = 16;  // of each bin, against conflicts

  u32 low[kBins][kCopies], high[kBins][kCopies];

  static DEVICE MassMemory& of(const DrawParams& p) {
    return *shared_at<MassMemory>(p.plan.counters_at);
  }

  // In the first block.
  DEVICE u64& answer(u32 rank, u32 bin) {
    return reinterpret_cast<u64*>(this + 1)[rank * kBins + bin];
  }

  DEVICE void add(u32 bin, u64 amount) {
    const u32 carried = (amount + ptx::shared_add(&low[bin][lane() % kCopies], u32(amount))) >> 32;
    if (carried) ptx::shared_add(&high[bin][lane() % kCopies], carried);
  }

  DEVICE u64 sum(u32 bin) const {
    u64 sum = 0;
    for (u32 i = 0; i < kCopies; ++i) {
      const u32 copy = (bin / 2 + i) % kCopies;
      sum += low[bin][copy] + (u64(high[bin][copy]) << 32);
    }
    return sum;
  }
};

// The winners have all come by now, so their mbarrier is free.
DEVICE u64* mass_mbarrier() { return &header().mbarriers[kWinnerMbarrier]; }

// Answers the question in the header.
COLD void answer(const DrawParams& p) {
  const Question question = *reinterpret_cast<Question*>(draw_header().question);
  const Scale scale(p, Team::whole_cluster(p).row, question.best_key);
  MassMemory& memory = MassMemory::of(p);
  for (u32 i = ptx::thread(); i < sizeof memory / sizeof(Vec); i += ptx::threads()) {
    reinterpret_cast<Vec*>(&memory)[i] = Vec{};
  }
  ptx::sync_block();
  if (question.kind == Question::masses) {
    u64 better = 0, likely = 0;
    each_key(p, [&](u32 key) {
      const u64 weight = scale(key);
      better += key < question.key ? weight : 0;
      likely += weight >= question.least ? weight : 0;
    });
    memory.add(0, better), memory.add(1, likely);
  } else {
    each_key(p, [&](u32 key) {
      const u32 bin = (key ^ question.key) >> question.shift;
      if (bin < kBins) memory.add(bin, question.kind == Question::weights ? scale(key) : 1);
    });
  }
  ptx::sync_block();
  for (u32 bin = ptx::thread(); bin < kBins; bin += ptx::threads()) {
    if (Team::whole_cluster(p).rank == 0) {
      memory.answer(0, bin) = memory.sum(bin);
    } else if constexpr (kClustered) {
      ptx::store_remote(0, &memory.answer(Team::whole_cluster(p).rank, bin), memory.sum(bin),
                        mass_mbarrier());
    }
  }
}

// What the other blocks do meanwhile.
DEVICE void answer_questions(const DrawParams& p) {
#pragma unroll 1
  for (u32 asked = 0;; ++asked) {
    if (ptx::thread() == 0) ptx::mbarrier_expect(mass_mbarrier(), sizeof(Question));
    ptx::mbarrier_wait(mass_mbarrier(), asked);
    if (reinterpret_cast<Question*>(draw_header().question)->kind == Question::none) return;
    answer(p);
    ptx::sync_block();
  }
}

// The first block's side. The whole block takes part in every call, and the last is `dismiss`.
class WholeRow {
 public:
  DEVICE WholeRow(const DrawParams& p, u32 best_key, Block& block)
      : p_(p), best_key_(best_key), block_(block) {}

  // The mass of the tokens better than `key`, and that of those weighing at least `least`.
  DEVICE void masses(u32 key, u64 least, u64& better, u64& likely) {
    ask({Question::masses, key, 0, best_key_, least});
    better = total(0), likely = total(1);
  }

  // The key whose tokens span `place` in the cumulative counts or weights, as the Spot's index.
  DEVICE Spot key_spanning(u64 place, Question::Kind kind) {
    Spot found = {0, 0};
#pragma unroll 1
    for (u32 shift = kKeyBits - 8; shift < kKeyBits; shift -= 8) {
      ask({kind, found.index, shift, best_key_, 0});
      const auto sums = running_sum(kBins, block_, [&](u32 bin) { return total(bin); });
      const Spot spot = sums.find(place - found.before);
      found = {found.index | spot.index << shift, found.before + spot.before};
    }
    return found;
  }

  // The column of the token that spans `place` in the cumulative weights.
  DEVICE u32 token_spanning(u64 place, const Scale& scale) {
    const Spot spot = key_spanning(place, Question::weights);
    // The last answers tell whose share it is in.
    const auto of_block = [&](u32 rank) {
      return MassMemory::of(p_).answer(rank, spot.index % kBins);
    };
    const Spot owner = running_sum(p_.plan.cluster, block_, of_block).find(place - spot.before);
    const u32 earlier = (place - spot.before - owner.before) / scale(spot.index);
    return column_with(spot.index, earlier, share_of(p_, owner.index));
  }

  DEVICE void dismiss() const { post({Question::none}); }

 private:
  DEVICE void post(const Question& question) const {
    ptx::sync_block();  // the answers before have been read
    if (ptx::thread() == 0) *reinterpret_cast<Question*>(draw_header().question) = question;
    ptx::sync_block();
    if constexpr (kClustered) {
      const u32 to = ptx::thread() / 2;
      Vec* half = draw_header().question + ptx::thread() % 2;
      if (to > 0 && to < p_.plan.cluster) ptx::store_remote(to, half, *half, mass_mbarrier());
    }
  }

  DEVICE void ask(const Question& question) {
    post(question);
    answer(p_);
    if constexpr (kClustered) {
      if (ptx::thread() == 0)
        ptx::mbarrier_expect(mass_mbarrier(), (p_.plan.cluster - 1) * kBins * sizeof(u64));
      ptx::mbarrier_wait(mass_mbarrier(), ++asked_);
    }
    ptx::sync_block();
  }

  DEVICE u64 total(u32 bin) const {
    u64 sum = 0;
    for (u32 rank = 0; rank < p_.plan.cluster; ++rank) sum += MassMemory::of(p_).answer(rank, bin);
    return sum;
  }

  // The column of the token with this key that has `earlier` such tokens before it in a window.
  // Each step narrows that to one warp's part of it.
  DEVICE u32 column_with(u32 key, u32 earlier, Window window) const {
    const u32 parts = greater(ptx::threads() / 32, 2u);
    u32* counts = shared_at<u32>(p_.plan.counters_at);
#pragma unroll 1
    while (window.length() > 1) {
      const auto part = [&, each = i64(divide_up(window.length(), parts))](u32 i) {
        return Window::clamped(window.from + i * each, window.from + (i + 1) * each, window.to);
      };
      for (u32 i = warp(); i < parts; i += ptx::threads() / 32) {
        u32 count = 0;
#pragma unroll 8
        for (u32 at = part(i).from + lane(); at < part(i).to; at += 32)
          count += key_at(p_, at) == key;
        count = ptx::warp_sum(count);
        if (lane() == 0) counts[i] = count;
      }
      ptx::sync_block();
      const Spot spot = running_sum(parts, block_, [&](u32 i) { return counts[i]; }).find(earlier);
      window = part(spot.index);
      earlier -= spot.before;
    }
    return window.from;
  }

  const DrawParams& p_;
  const u32 best_key_;
  Block& block_;
  u32 asked_ = 0;
};
