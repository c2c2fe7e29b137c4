// A row's sampling settings, and the random numbers that follow from them.
#pragma once

#include "topk/params.cuh"

// Holds a setting both as a float and as an integer. The reader knows which it is.
struct Number {
  float real;
  i64 integer;
};

// A setting is an array with an entry for each row, or else a scalar.
struct Setting {
  Strided<1> array;
  double real;
  u64 integer;
  u32 entries;  // unless 0, the array has so many: one for each request

  // Reads a row's setting word by word, so that lanes can read settings of different dtypes at
  // once.
  DEVICE Number of(u32 row) const {
    const i32* words = array.at<i32>(row);
    const i32 low = ptx::load_if(bool(array), words, 0);
    const u64 both = u64(u32(ptx::load_if(array.is_wide(), words + 1, 0))) << 32 | u32(low);
    if (!array) return {float(real), i64(integer)};
    if (array.is_wide()) return {float(ptx::as_double(both)), i64(both)};
    return {ptx::as_float(low), low};
  }
};

// In the order of SETTINGS in deepselect_cupy/_sample/request.py.
enum Name : u32 { kTopK, kTopP, kMinP, kTemperature, kUniform, kSeed, kPosition, kSettings };

enum class FilterOrder : u32 { top_k_first, min_p_first, joint };

// Where the random numbers come from: `uniform`; a seed and the row's number; or a seed and a
// position, which with fresh entropy is the row's number. `none`: the cut is wanted, not a token.
enum class Source : u32 { uniform, lone_seed, position, entropy, none };

// `indices` takes each row's token as int32, or else its Kept.
struct DrawParams : Params {
  Setting settings[7];
  FilterOrder order;
  Source source;
  u32 tries_roughly;    // see draw_small.cu
  Strided<1> requests;  // [rows], int32 or int64

  DEVICE Number setting(u32 name, u32 row) const {
    const Setting& given = settings[name];
    return given.of(requests && given.entries ? requests.clamped(0, given.entries - 1, row) : row);
  }
};

// Which of a row's tokens pass the filters: those up to `last` that weigh at least `least`.
struct Kept {
  u64 last, least, mass;
  float best, temperature;  // `best` is NaN for a row without a token

  static DEVICE Kept load(const Kept* from) {
    return {ptx::load(&from->last), ptx::load(&from->least), ptx::load(&from->mass),
            ptx::load(&from->best), ptx::load(&from->temperature)};
  }

  DEVICE void store(Kept* to) const {
    ptx::store(&to->last, last), ptx::store(&to->least, least), ptx::store(&to->mass, mass);
    ptx::store(&to->best, best), ptx::store(&to->temperature, temperature);
  }
};

// SplitMix64's output number `n` (Steele, Lea and Flood, 2014).
DEVICE u64 splitmix(u64 seed, u64 n) {
  u64 x = seed + (n + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

DEVICE u64 rounded_up(double x) { return u64(x) + (double(u64(x)) < x); }

DEVICE u64 place_in(u64 mass, double uniform) { return lesser(u64(uniform * mass), mass - 1); }

// What the settings mean. Values out of range count as the nearest.
class Rule {
 public:
  DEVICE Rule(const DrawParams& p, const Number* numbers, u32 row)
      : p_(p), numbers_(numbers), row_(row) {}

  DEVICE float temperature() const { return numbers_[kTemperature].real; }
  DEVICE bool is_greedy() const { return !(temperature() > 0); }
  DEVICE bool has_top_p() const { return numbers_[kTopP].real < 1; }
  DEVICE bool has_min_p() const { return numbers_[kMinP].real > 0; }

  // Whether the way of drawing is free to choose, and so may save work.
  DEVICE bool is_keyed() const {
    return p_.source == Source::position || p_.source == Source::entropy;
  }

  // How many tokens top_k keeps: from 1 to the row's length.
  DEVICE u32 k() const {
    const i64 k = numbers_[kTopK].integer;
    return is_greedy() ? 1 : k > 0 && k < p_.columns ? k : p_.columns;
  }

  // Whether it draws by race.cuh's race.
  DEVICE bool races() const { return is_keyed() && k() == p_.columns && p_.columns > kMaxK; }

  DEVICE u64 least_weight(u64 of_best) const {
    return has_min_p() ? rounded_up(double(lesser(numbers_[kMinP].real, 1.f)) * of_best) : 0;
  }

  // The mass that reaches top_p of `base`, within float32's rounding.
  DEVICE u64 target(u64 base) const {
    const double share = double(greater(0.f, numbers_[kTopP].real)) * (1 - 0x1p-22);
    return has_top_p() ? greater(rounded_up(share * base), 1ull) : ~0ull;
  }

  // A keyed draw's random numbers all follow from this.
  DEVICE u64 stream() const {
    const u64 position = p_.source == Source::entropy ? number() : numbers_[kPosition].integer;
    return splitmix(splitmix(numbers_[kSeed].integer, 0), position);
  }

  // Random number `which` of the row, from 0 to 1. Only a keyed draw has a second one.
  DEVICE double uniform(u32 which) const {
    if (is_keyed()) return (splitmix(stream(), which) >> 11) * 0x1p-53;
    if (p_.source == Source::uniform) return lesser(greater(0.f, numbers_[kUniform].real), 1.f);
    return (splitmix(numbers_[kSeed].integer, number()) >> 40) * 0x1p-24;
  }

 private:
  DEVICE u64 number() const { return p_.first_row + row_ * p_.row_step; }

  const DrawParams& p_;
  const Number* const numbers_;
  const u32 row_;
};
