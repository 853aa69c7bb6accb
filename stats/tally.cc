#include "stats/tally.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <limits>
#include <span>
#include <type_traits>

#include "convert/elements.h"
#include "convert/float_types.h"

namespace tiepoint {
namespace {

// An F4 has a sign and then these, by its lower three bits.
constexpr std::array<double, 8> kSizesOfF4 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

// Separate sums, which the compiler keeps side by side in vector registers.
struct Lanes {
  static constexpr int kCount = 32;

  template <typename T>
  static Lanes Of(const std::byte* bytes, int64_t rounds) {
    constexpr int64_t kInfinity = std::bit_cast<int64_t>(std::numeric_limits<double>::infinity());
    Lanes lanes;
    for (int64_t round = 0; round < rounds; ++round) {
      for (int i = 0; i < kCount; ++i) {
        // Without its sign, a double compares as its bits do, and NaNs come after infinity.
        const int64_t size = std::bit_cast<int64_t>(WidenedAt<T>(bytes, (round * kCount) + i)) &
                             std::numeric_limits<int64_t>::max();
        const int64_t finite_size = size < kInfinity ? size : 0;
        lanes.squares[i] += std::bit_cast<double>(finite_size) * std::bit_cast<double>(finite_size);
        lanes.largest[i] = std::max(lanes.largest[i], finite_size);
        lanes.finite[i] += size < kInfinity ? 1 : 0;
      }
    }
    return lanes;
  }

  std::array<double, kCount> squares{};
  std::array<int64_t, kCount> largest{};
  std::array<int64_t, kCount> finite{};
};

}  // namespace

bool CanTally(DType dtype) {
  using enum DType;
  constexpr std::array kOthers = {kF4, kF8E5M2, kF8E4M3, kF8E8M0, kF8E4M3Fnuz, kF8E5M2Fnuz, kC64};
  return IsPlainFloat(dtype) || std::ranges::count(kOthers, dtype) > 0;
}

ValueTally ValueTally::Of(DType dtype, std::span<const std::byte> bytes) {
  ValueTally tally;
  if (IsPlainFloat(dtype)) {
    WithFloatType(dtype, [&]<typename T>(T) { tally.AddFloats<T>(bytes); });
  } else if (dtype == DType::kC64) {
    for (int64_t i = 0; i < std::ssize(bytes) / 4; i += 2) {
      const double real = ElementAt<float>(bytes.data(), i);
      const double imaginary = ElementAt<float>(bytes.data(), i + 1);
      tally.AddValue(std::sqrt((real * real) + (imaginary * imaginary)));
    }
  } else {
    tally.AddBytes(dtype, bytes);
  }
  return tally;
}

void ValueTally::Add(const ValueTally& other) {
  squares_ += other.squares_;
  largest_ = std::max(largest_, other.largest_);
  finite_ += other.finite_;
  non_finite_ += other.non_finite_;
}

Magnitudes ValueTally::Result() const {
  const long double mean = finite_ == 0 ? 0 : squares_ / finite_;
  return {static_cast<double>(std::sqrt(mean)), largest_, non_finite_};
}

void ValueTally::AddValue(long double value, int64_t times) {
  if (times == 0) return;
  (std::isfinite(value) ? finite_ : non_finite_) += times;
  if (!std::isfinite(value)) return;
  squares_ += value * value * times;
  largest_ = std::max(largest_, static_cast<double>(std::abs(value)));
}

// Counts how often each byte occurs, and then works out each one's value once.
void ValueTally::AddBytes(DType dtype, std::span<const std::byte> bytes) {
  // Several tables, so that a run of equal bytes does not wait on one counter.
  constexpr size_t kTables = 4;
  std::array<std::array<int64_t, 256>, kTables> counts{};
  size_t at = 0;
  for (; at + kTables <= bytes.size(); at += kTables) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kTables; ++i) ++counts[i][static_cast<uint8_t>(bytes[at + i])];
  }
  for (; at < bytes.size(); ++at) ++counts[0][static_cast<uint8_t>(bytes[at])];
  for (int code = 0; code < 256; ++code) {
    int64_t times = 0;
    for (const auto& table : counts) times += table[code];
    if (times == 0) continue;
    if (dtype == DType::kF4) {
      AddValue(kSizesOfF4[code & 7], times);
      AddValue(kSizesOfF4[(code >> 4) & 7], times);
    } else {
      const auto byte = static_cast<std::byte>(code);
      AddValue(ValueOf(dtype, &byte).real(), times);
    }
  }
}

template <typename T>
void ValueTally::AddFloats(std::span<const std::byte> bytes) {
  const int64_t count = std::ssize(bytes) / static_cast<int64_t>(sizeof(T));
  int64_t done = count / Lanes::kCount * Lanes::kCount;
  Lanes lanes;
  Vectorised([&] { lanes = Lanes::Of<T>(bytes.data(), done / Lanes::kCount); });
  const auto largest = std::bit_cast<double>(std::ranges::max(lanes.largest));
  // Only the squares of an F64 can leave a double's range. Then it goes one by one.
  if (largest > 1e140 || (largest > 0 && largest < 1e-140)) {
    done = 0;
  } else {
    for (int i = 0; i < Lanes::kCount; ++i) {
      squares_ += lanes.squares[i];
      finite_ += lanes.finite[i];
      non_finite_ += (done / Lanes::kCount) - lanes.finite[i];
    }
    largest_ = std::max(largest_, largest);
  }
  for (; done < count; ++done) AddValue(WidenedAt<T>(bytes.data(), done));
}

}  // namespace tiepoint
