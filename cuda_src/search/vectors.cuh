// The rows of a corpus, or of the queries: any dtype, dimension and strides.
#pragma once

#include "common/array.cuh"

DEVICE constexpr u32 bytes_of(Dtype type) {
  return type == Dtype::float32 ? 4 : type == Dtype::int8 || type == Dtype::uint8 ? 1 : 2;
}

// The elements in a Vec.
template <Dtype kType>
constexpr u32 kElements = sizeof(Vec) / bytes_of(kType);

// Element i of those. A byte is put into the mantissa of 2^23: converting it is slower.
template <Dtype kType>
DEVICE float element_of(const Vec& v, u32 i) {
  constexpr u32 kBytes = bytes_of(kType), kBias = kType == Dtype::int8 ? 128 : 0;
  const u32 bits = v.word[i * kBytes / 4] >> i * kBytes % 4 * 8;
  if constexpr (kBytes > 1) return ptx::widen<kType>(bits);
  return ptx::as_float((bits & 0xff) ^ (0x4b000000 | kBias)) - (0x1p23f + kBias);
}

// Where one Vec of a row is. It is not wanted if `row` is null.
struct Place {
  const u8* row;
  u32 vector;
};

struct Vectors {
  u8* address;
  i64 stride, step;  // in bytes, to the next row and to the next element
  u32 count, dimensions;
  u32 grain;  // rows are contiguous, and start and end at multiples of 16, 8 or 4 bytes; or 0
  Dtype type;

  DEVICE const u8* row(u32 number) const { return address + number * stride; }

  template <Dtype kType>
  DEVICE float element(u32 number, u32 dimension) const {
    const u8* at = row(number) + dimension * step;
    return element_of<kType>({{ptx::load(reinterpret_cast<const Unsigned<bytes_of(kType)>*>(at))}},
                             0);
  }

  // The whole block asks L2 for the rows number(0) to number(rows - 1).
  template <class Number>
  DEVICE void prefetch(u32 rows, Number number) const {
    const u32 bytes = grain ? dimensions * bytes_of(type) : 0, lines = divide_up(bytes, 128u);
#pragma unroll 1
    for (u32 i = ptx::thread(); i < rows * lines; i += ptx::threads()) {
      ptx::prefetch_line(row(number(i / lines)) + bytes - 1 - i % lines * 128);
    }
  }

  // Loads held[i] from place(i). What is not wanted, or lies beyond its row, is zero.
  template <Dtype kType, u32 kCount, class F>
  DEVICE void load(Vec (&held)[kCount], u64 policy, F place) const {
    constexpr u32 kBytes = bytes_of(kType);
    const u32 bytes = dimensions * kBytes;
    for_each(held, [](Vec& v) { v = {}; });
    if (grain == 16) {
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) {
        const Place at = place(i);
        ptx::stream_vector_if(at.row && 16 * at.vector < bytes, held[i],
                              reinterpret_cast<const Vec*>(at.row) + at.vector, policy);
      }
    } else if (grain == 8) {
      load_pieces<u64>(held, bytes / 8, 8, place);
    } else if (grain == 4 && kBytes < 4) {
      load_pieces<u32>(held, bytes / 4, 4, place);
    } else {
      load_pieces<Unsigned<kBytes>>(held, dimensions, step, place);
    }
  }

 private:
  template <class Piece, u32 kCount, class F>
  static DEVICE void load_pieces(Vec (&held)[kCount], u32 pieces, i64 step, F place) {
    constexpr u32 kEach = sizeof(Vec) / sizeof(Piece);
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const Place at = place(i);
      const u32 stop = at.row ? pieces : 0;
      const u8* from = at.row + at.vector * kEach * step;
#pragma unroll
      for (u32 j = 0; j < kEach; ++j, from += step) {
        const u64 piece =
            at.vector * kEach + j < stop ? ptx::load(reinterpret_cast<const Piece*>(from)) : 0;
        held[i].word[j * sizeof(Piece) / 4] |= u32(piece) << j * sizeof(Piece) % 4 * 8;
        if constexpr (sizeof(Piece) == 8) held[i].word[2 * j + 1] = piece >> 32;
      }
    }
  }
};
