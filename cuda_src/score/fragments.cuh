// Keys and heads on their way to the tensor cores, through registers.
//
// Four lanes share a vector, 16 bytes at a time. The tensor cores then see its elements in an order
// of their own, which a dot product does not mind, as long as keys and heads have the same. Keys
// that the tensor cores read in place keep their order, and so do their heads.
#pragma once

#include "score/indexer.cuh"

constexpr Dtype kProduct = Dtype::PRODUCT_TYPE;  // what the tensor cores multiply
constexpr bool kAligned = ALIGNED;               // keys and heads consist of whole 16-byte vectors
constexpr bool kKeysInPlace = kPaged && !kBlockScaled;
constexpr bool kWgmma = WGMMA_PRODUCTS;
constexpr u32 kSlabs = divide_up(KEY_BYTES, 128);
constexpr u32 kPieces = KEY_BYTES / 64;  // vectors of a key or head that a lane holds, at most
constexpr u32 kGrowth = kProduct == kOperand ? 1 : 16 / kOperandBits;
constexpr u32 kPieceWords = 4 * kGrowth;                            // of a vector, once converted
constexpr u32 kWords = kPieces * kPieceWords, kSteps = kWords / 2;  // a product takes two
constexpr u32 kTiles = TILES;                                       // of 16 keys, that a warp holds
constexpr u32 kRows = 2 * kTiles, kWarpKeys = 16 * kTiles;          // a lane has part of kRows keys
constexpr u32 kPieceItems = sizeof(Vec) / kOperandBytes;
constexpr u32 kPiecesPerScale = divide_up(kScaleBlock / kPerItem, kPieceItems);
constexpr u32 kScales = kBlockScaled ? 4 * kPieces / kPiecesPerScale : 1;  // of a key, at most

// The number, within its vector, of one of this lane's pieces.
DEVICE u32 piece_number(u32 piece) { return 4 * piece + lane() % 4; }

// Starts to load a piece of the vector at `first`, which may be null. Beyond the vector's end,
// `raw` must be zero already.
DEVICE void load_piece(const ScoreParams& p, Vec& raw, const u8* first, i64 stride, u32 piece,
                       u64 policy) {
  const u32 item = piece_number(piece) * kPieceItems;
  if constexpr (kAligned) {
    const Vec* address = reinterpret_cast<const Vec*>(first) + piece_number(piece);
    ptx::stream_vector_if(first && item < p.dimensions, raw, address, policy);
  } else {
    raw = Vec{};
#pragma unroll
    for (u32 i = 0; i < kPieceItems; ++i) {
      const auto* address =
          reinterpret_cast<const Unsigned<kOperandBytes>*>(first + (item + i) * stride);
      const u32 bits = first && item + i < p.dimensions ? ptx::load(address) : 0;
      raw.word[i * kOperandBytes / 4] |= bits << i * kOperandBytes % 4 * 8;
    }
  }
}

DEVICE bool has_scale(const ScoreParams& p, u32 number) {
  return number * kScaleBlock < p.dimensions * kPerItem;
}

DEVICE void convert(const Vec& raw, u32 scale_byte, u32 (&words)[kPieceWords]) {
  if constexpr (kGrowth > 1) {
    widen_vector(raw, scale_byte, words);
  } else if constexpr (kWgmma) {
    // An instruction rounds its own sum. So it must get the same 32 bytes as it would of a key in
    // place, though in any order: two of the lanes have those, and give the others half.
    const bool upper = lane() & 2;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 theirs = ptx::from_lane(upper ? raw.word[i] : raw.word[2 + i], lane() ^ 2);
      words[i] = upper ? theirs : raw.word[i], words[2 + i] = upper ? raw.word[2 + i] : theirs;
    }
  } else {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) words[i] = raw.word[i];
  }
}

// Each lane answers for one of the warp's keys, or with one tile, two lanes do.
DEVICE u32 lane_key() { return lane() % kRows * 8 + lane() / 4; }
DEVICE u32 lane_with_row(u32 row) { return lane() / 4 * 4 + row; }

// 64 keys as TMA lays them out: in slabs of 128 bytes of each, whose vectors are swizzled. Beyond a
// key's end they are zero.
struct alignas(1024) SwizzledKeys {
  Vec slabs[kSlabs][64][8];
};

using Fragments = Vec[kTiles][kSteps];  // a warp's keys, as the tensor cores take them

// A warp's keys in registers, in the format in which they are stored.
class RawKeys {
 public:
  // Starts the loads. `place` is that of this lane's own key.
  DEVICE void load(const ScoreParams& p, Place place, u64 policy) {
    const bool exists = place.exists(p);
    const u64 address = exists ? reinterpret_cast<u64>(p.k.at<u8>(place.page, place.key(p))) : 0;
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      const u32 from = lane_with_row(row);
      const u64 first =
          u64(ptx::from_lane(address >> 32, from)) << 32 | ptx::from_lane(address, from);
#pragma unroll
      for (u32 piece = 0; piece < kPieces; ++piece) {
        load_piece(p, raw_[row][piece], reinterpret_cast<const u8*>(first), p.k.strides[2], piece,
                   policy);
      }
    }
    const u8* scale = p.scale.at<u8>(place.page, place.key(p));
    if constexpr (kBlockScaled) {
#pragma unroll
      for (u32 i = 0; i < kScales; ++i) {
        scales_[i] =
            exists && has_scale(p, i) ? ptx::load(scale + i * p.scale.strides[2]) : kUnitScale;
      }
    } else {
      scales_[0] = ptx::stream_word_if(exists && p.scale, scale, ptx::as_bits(1), policy);
    }
  }

  // Reads the keys from shared memory, where the scales lie end to end. `first` is the warp's first
  // key there.
  DEVICE void read(const ScoreParams& p, const SwizzledKeys& keys, const u8* scales, u32 first) {
#pragma unroll
    for (u32 i = 0; i < kRows * kPieces; ++i) {
      const u32 row = i / kPieces, piece = i % kPieces, key = first + 8 * row + lane() / 4;
      raw_[row][piece] = keys.slabs[piece / 2][key][piece_number(piece % 2) ^ lane() / 4];
    }
    const u8* key_scales = scales + (first + lane_key()) * u32(p.scale.strides[1]);
    if constexpr (kBlockScaled) {
#pragma unroll
      for (u32 i = 0; i < kScales; ++i) scales_[i] = has_scale(p, i) ? key_scales[i] : kUnitScale;
    } else {
      scales_[0] = p.scale ? *reinterpret_cast<const u32*>(key_scales) : ptx::as_bits(1);
    }
  }

  // What the sum over the heads is to be multiplied by, for this lane's own key.
  DEVICE float scale() const { return kBlockScaled ? 1 : ptx::as_float(scales_[0]); }

  DEVICE void to_fragments(Fragments& fragments) const {
    u32 packed[divide_up(kScales, 4)] = {};
#pragma unroll
    for (u32 i = 0; i < kScales; ++i) packed[i / 4] |= scales_[i] << i % 4 * 8;
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
#pragma unroll
      for (u32 piece = 0; piece < kPieces; ++piece) {
        u32 byte = kUnitScale, words[kPieceWords];
        if constexpr (kBlockScaled) {
          const u32 four = ptx::from_lane(packed[piece / kPiecesPerScale], lane_with_row(row));
          byte = u8(four >> piece_number(piece) / kPiecesPerScale % 4 * 8);
        }
        convert(raw_[row][piece], byte, words);
#pragma unroll
        for (u32 i = 0; i < kPieceWords; ++i) {
          fragments[row / 2][(piece * kPieceWords + i) / 2].word[i % 2 * 2 + row % 2] = words[i];
        }
      }
    }
  }

 private:
  Vec raw_[kRows][kPieces] = {};
  u32 scales_[kScales] = {};
};

// Eight heads in shared memory, as matrices of 8 rows by 16 bytes.
struct alignas(128) HeadTile {
  u32 words[kWords][32];
};

// A warp's eight heads as they are stored.
class RawHeads {
 public:
  // Starts the loads. Four lanes share head number `first + lane / 4`, of `padded`.
  DEVICE RawHeads(const ScoreParams& p, u32 sequence, u32 query, u32 first, u32 padded) {
    const u32 column = first + lane() / 4;
    const PaddedHead source =
        kWgmma ? PaddedHead::in_chains(p, column) : PaddedHead(p, column, padded);
    weight_ = weight_at(p, sequence, query, source.head), share_ = source.share;
#pragma unroll
    for (u32 piece = 0; piece < kPieces; ++piece) {
      load_piece(p, raw_[piece], p.q.at<u8>(sequence, query, source.head), p.q.strides[3], piece,
                 ptx::cache_policy(false));
      const u32 number = piece_number(piece) / kPiecesPerScale;
      scales_[piece] = kBlockScaled && p.q_scale && has_scale(p, number)
                           ? ptx::load(p.q_scale.at<u8>(sequence, query, source.head, number))
                           : kUnitScale;
    }
  }

  DEVICE void store(HeadTile& tile, float* weights) const {
    if (lane() % 4 == 0) weights[lane() / 4] = weight_ * share_;
#pragma unroll
    for (u32 piece = 0; piece < kPieces; ++piece) {
      if constexpr (kKeysInPlace) {
        reinterpret_cast<Vec*>(tile.words[piece_number(piece)])[lane() / 4] = raw_[piece];
      } else {
        u32 words[kPieceWords];
        convert(raw_[piece], scales_[piece], words);
#pragma unroll
        for (u32 i = 0; i < kPieceWords; ++i)
          tile.words[piece * kPieceWords + i][lane()] = words[i];
      }
    }
  }

 private:
  Vec raw_[kPieces] = {};
  u32 scales_[kPieces];
  float weight_, share_;
};
