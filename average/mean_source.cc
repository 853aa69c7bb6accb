#include "average/mean_source.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "client/load/checkpoint_reader.h"
#include "convert/float_types.h"

namespace tiepoint {
namespace {

// Long reads suit the storage, and few bytes in all suit the cache and the memory.
int64_t StepFor(size_t sources) {
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor((16U << 20) / sources)), 512 << 10,
                             2 << 20);
}

// A fixed length lets the compiler keep the sums in vector registers.
template <typename T, int kLength>
void AverageElements(std::span<const std::byte* const> terms, int64_t first, std::byte* out) {
  // The sum of finite F64 values can overflow, so these are scaled by a power of two first.
  constexpr double kScale = std::is_same_v<T, double> ? 0x1p-7 : 1;
  using Narrower =
      std::conditional_t<std::is_same_v<T, Bfloat16> || std::is_same_v<T, _Float16>, float, T>;
  std::array<double, kLength> sums;
  sums.fill(-0.0);
  for (const std::byte* term : terms) {
    for (int i = 0; i < kLength; ++i) sums[i] += WidenedAt<T>(term, first + i) * kScale;
  }
  const double divisor = static_cast<double>(terms.size()) * kScale;
  std::array<T, kLength> means;
  for (int i = 0; i < kLength; ++i)
    means[i] = static_cast<T>(static_cast<Narrower>(sums[i] / divisor));
  std::memcpy(out + (first * sizeof(T)), means.data(), sizeof(means));
}

void AverageBytes(DType dtype, std::span<const std::byte* const> terms, std::span<std::byte> out) {
  // The mean of complex numbers is that of each half.
  WithFloatType(dtype == DType::kC64 ? DType::kF32 : dtype, [&]<typename T>(T) {
    Vectorised([&] {
      constexpr int kAtOnce = 64;
      const int64_t count = std::ssize(out) / static_cast<int64_t>(sizeof(T));
      int64_t at = 0;
      for (; at + kAtOnce <= count; at += kAtOnce)
        AverageElements<T, kAtOnce>(terms, at, out.data());
      for (; at < count; ++at) AverageElements<T, 1>(terms, at, out.data());
    });
  });
}

}  // namespace

class MeanSource::Mean : public PrefetchedMemory {
 public:
  Mean(MeanSource& source, const Terms::Tensor& tensor)
      : PrefetchedMemory(source.reads_), source_(source), tensor_(tensor) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) override {
    return source_.Fill(tensor_, offset, out);
  }

 private:
  MeanSource& source_;
  const Terms::Tensor& tensor_;
};

MeanSource::MeanSource(std::span<const Checkpoint> sources)
    : sources_(sources), step_(StepFor(sources.size())) {
  for (const Checkpoint& source : sources) {
    const RangeReader& reader = readers_.emplace_back(CheckpointReader::Of(source).stored());
    buffer_size_ = std::max(buffer_size_, reader.BufferSizeFor(step_));
  }
}

Memory MeanSource::MemoryOf(const Terms::Tensor& tensor) {
  return Memory(std::make_shared<Mean>(*this, tensor));
}

absl::Status MeanSource::Fill(const Terms::Tensor& tensor, int64_t offset,
                              std::span<std::byte> out) {
  Mapping buffers;
  {
    const absl::MutexLock lock(mutex_);
    if (!spare_buffers_.empty()) {
      buffers = std::move(spare_buffers_.back());
      spare_buffers_.pop_back();
    }
  }
  if (buffers.bytes().empty()) {
    TP_ASSIGN_OR_RETURN(buffers, Mapping::Create(buffer_size_ * std::ssize(sources_)));
  }
  // Steps end where the newest source's blocks do, so that no block is read twice.
  for (int64_t done = 0; done < std::ssize(out);) {
    const int64_t in_file = tensor.newest->bytes.begin + offset + done;
    const int64_t length = std::min(step_ - (in_file % step_), std::ssize(out) - done);
    TP_RETURN_IF_ERROR(FillStep(tensor, offset + done, out.subspan(done, length), buffers.bytes()));
    done += length;
  }
  const absl::MutexLock lock(mutex_);
  spare_buffers_.push_back(std::move(buffers));
  return absl::OkStatus();
}

absl::Status MeanSource::FillStep(const Terms::Tensor& tensor, int64_t offset,
                                  std::span<std::byte> out, std::span<std::byte> buffers) {
  const auto read = [&](size_t source, const TableEntry& entry) {
    const ByteRange range{entry.bytes.begin + offset, entry.bytes.begin + offset + std::ssize(out)};
    bytes_read_ += range.size();
    return CheckpointReader::Of(sources_[source]).Reading({}, [&] {
      return readers_[source].Read(entry.file, range, buffers.subspan(source * buffer_size_));
    });
  };
  if (tensor.summed.empty()) {
    TP_ASSIGN_OR_RETURN(const auto bytes, read(sources_.size() - 1, *tensor.newest));
    std::ranges::copy(bytes, out.begin());
    return absl::OkStatus();
  }
  std::vector<const std::byte*> terms;
  for (size_t source = 0; source < sources_.size(); ++source) {
    TP_ASSIGN_OR_RETURN(const auto bytes, read(source, *tensor.summed[source]));
    terms.push_back(bytes.data());
  }
  AverageBytes(tensor.newest->dtype, terms, out);
  return absl::OkStatus();
}

}  // namespace tiepoint
