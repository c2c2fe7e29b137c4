// A block's share of a row, as the bins of a wide histogram in shared memory.
//
// It is a `Held` whose keys are those bins: see radix_select.cuh. The exact keys are read from the
// row again, which is still in cache.
#pragma once

#include "topk/centre.cuh"
#include "topk/histogram.cuh"
#include "topk/share_reader.cuh"

class BinnedShare {
 public:
  using Handle = u32;
  static constexpr u32 kKeysPerVector = ShareReader::kPadding, kCodeWords = 1;
  static constexpr bool kHasMoreCodes = true;

  DEVICE BinnedShare(const Params& p, const Row& row) : p_(p), row_(row), reader_(row) {}

  // The bins follow it in shared memory.
  DEVICE u32* histogram() const { return shared_at<u32>(p_.plan.bins_at); }

  // Reads the share, and counts its bins. It ends with a barrier.
  DEVICE void count(const Cluster& cluster) {
    Centre centre(p_, row_);
    // An ordinary row has at most 16 edges. The last warp loads them along with its vectors.
    u32 edge_handle = kNoEdge, edge_bits = 0;
    const auto prepare = [&] {
      if (!kExtended && warp() == kWarps - 1) {
        if (const u32 at = reader_.edge(31 - lane(), reader_.whole()); at < reader_.places()) {
          edge_handle = at;
          if (reader_.is_inside(at)) edge_bits = ptx::load(row_.data + column(at));
        }
        edge_handle = ptx::computed_now(edge_handle);
      }
      clear_histogram(histogram());
      deal_runs();
      cluster.pad_slots();
      prepare_slots(p_, row_.group.row);
      centre.share();
      ptx::sync_block();
      centre.receive();
    };

    Run whole = reader_.whole();
    if constexpr (kBlocks) {
      prepare();
      whole = row_.pool(p_, [&](u32 handle, u32 key) { count_one(handle, bin_of_key(key)); });
    } else {
      reader_.each_whole(prepare, [&](const Vec& raw, u32 handle) {
        const Vec scores = each_word(raw, [&](u32 word) { return centre.canonical(word); });
        store_pairs(handle, [&](u32 i) {
          const u32 pair = bin_pair(scores.word[i / kPerWord], scores.word[(i + 1) / kPerWord]);
          ptx::count_halves(histogram(), pair);
          return pair;
        });
      });
    }
    if constexpr (kExtended) {
      reader_.each_edge(whole, [&](u32 at) {
        count_one(at, reader_.is_inside(at) ? bin_of_key(key(at)) : kNoBin);
      });
    } else if (edge_handle != kNoEdge) {
      const bool inside = reader_.is_inside(edge_handle);
      count_one(edge_handle, inside ? bin_of_canonical(centre.canonical(edge_bits)) : kNoBin);
    }
    ptx::sync_block();
  }

  // Reads the exact keys: see crowded_bin.cuh.
  template <class F>
  DEVICE void each_key(u32 bin, F f) const {
    each_exact(
        [&](const Vec& keys, u32 handle) {
          const Pairs pairs = *reinterpret_cast<const Pairs*>(bins() + handle);
#pragma unroll
          for (u32 i = 0; i < kPerVector; ++i) {
            f(key_in(keys, i), u16(pairs.word[i / 2] >> i % 2 * 16) == bin);
          }
        },
        [&](u32 key, u32 handle) { f(key, bins()[handle] == bin); });
  }

  // Bins the share again, so that the `middle` bin has just the key `cut`. It ends with a barrier.
  DEVICE void split_at(u32 cut, u32 middle) const {
    const auto bin = [&](u32 key) { return key < cut ? 0 : key > cut ? kNoBin : middle; };
    each_exact(
        [&](const Vec& keys, u32 handle) {
          store_pairs(handle,
                      [&](u32 i) { return bin(key_in(keys, i)) | bin(key_in(keys, i + 1)) << 16; });
        },
        [&](u32 key, u32 handle) { bins()[handle] = bin(key); });
    ptx::sync_block();
  }

  // Gives each thread its run of vectors. `count` calls it, and it must come before `run`. An odd
  // length spreads a warp's reads over all banks. A length of five takes one more word of codes
  // than four, which costs more than the conflicts do if there are finalists to rank and few warps
  // to hide that.
  DEVICE void deal_runs() {
    const u32 vectors = reader_.places() / kKeysPerVector, least = divide_up(vectors, kThreads);
    const u32 length = least > (kExactBins || kThreads > 512 ? 2 : 4) ? least | 1 : least;
    const u32 first = lesser(ptx::thread() * length, vectors);
    run_ = {ptx::computed_now(first), ptx::computed_now(lesser(length, vectors - first))};
  }

  DEVICE Run run(u32) const { return run_; }

  DEVICE u32 code_word(Run run, u32 at, u32 bin) const {
    const auto codes = [&](u32 i) { return codes_of_bins((vectors() + run.first + at)[i], bin); };
    const u32 first = codes(0);
    return at + 1 < run.count ? first | codes(1) << 16 : first;
  }

  // The first call stores the code word over the bins that it came from, and later calls read it
  // there.
  DEVICE u32 further_code_word(Run run, u32 at, u32 bin, bool again) const {
    u32& kept = (vectors() + run.first)[at].word[0];
    return again ? kept : kept = code_word(run, at, bin);
  }

  DEVICE u32 column(u32 handle) const { return reader_.column(handle); }
  DEVICE u32 key(u32 handle) const { return row_.key(p_, column(handle)); }

 private:
  static constexpr u32 kNoBin = kWideBins;  // of a place outside the window
  static constexpr u32 kNoEdge = ~0u;

  using Pairs = Words<kPerVector / 2>;  // the bins of one vector of the row

  DEVICE u16* bins() const { return reinterpret_cast<u16*>(histogram() + kWideBins); }
  DEVICE Vec* vectors() const { return reinterpret_cast<Vec*>(bins()); }

  DEVICE void count_one(u32 handle, u32 bin) const {
    bins()[handle] = bin;
    if (bin != kNoBin) ptx::shared_add(histogram() + bin, 1);
  }

  // pair(i) gives the bins of a vector's elements i and i + 1.
  template <class F>
  DEVICE void store_pairs(u32 handle, F pair) const {
    Pairs made;
#pragma unroll
    for (u32 i = 0; i < kPerVector; i += 2) made.word[i / 2] = pair(i);
    *reinterpret_cast<Pairs*>(bins() + handle) = made;
  }

  // Calls for_vector(keys, handle) and for_edge(key, handle) for this thread's part of the window.
  template <class ForVector, class ForEdge>
  DEVICE void each_exact(ForVector for_vector, ForEdge for_edge) const {
    const Codec codec(p_.largest);
    if constexpr (!kBlocks) {
      reader_.each_whole([] {}, [&](const Vec& raw, u32 at) { for_vector(codec.keys(raw), at); });
    }
    reader_.each_edge(reader_.whole(), [&](u32 at) {
      if (reader_.is_inside(at)) for_edge(key(at), at);
    });
  }

  const Params& p_;
  const Row& row_;
  const ShareReader reader_;
  Run run_;
};
