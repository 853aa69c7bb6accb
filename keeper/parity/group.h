#ifndef TIEPOINT_KEEPER_PARITY_GROUP_H_
#define TIEPOINT_KEEPER_PARITY_GROUP_H_

#include <cstdint>
#include <vector>

namespace tiepoint {

// Hosts that hold each other's parity, as the disks of RAID 5 do. Each cuts its exposed bytes into
// one *chunk* for every other, and keeps the XOR of the chunks that are meant for it. So a host's
// parity holds nothing of its own, and the others can rebuild all its chunks.
struct Group {
  static constexpr int kLargest = 5;

  // A job's hosts are cut into as few groups as can be, of nearly equal size. So with two hosts or
  // more, each group has two, and the first two hosts are in one.
  static Group Of(int host, int hosts) {
    const int64_t groups = (hosts + kLargest - 1) / kLargest;
    const int64_t number = (((host + 1) * groups) - 1) / hosts;
    const auto first = static_cast<int>(number * hosts / groups);
    return {first, static_cast<int>((number + 1) * hosts / groups) - first};
  }

  bool Has(int host) const { return host >= first && host < first + size; }
  int chunks() const { return size - 1; }
  // The number of the chunk of `owner` that goes into the parity of `holder`, and the reverse.
  int ChunkFor(int holder, int owner) const { return holder - first - (holder > owner ? 1 : 0); }
  int HolderOf(int chunk, int owner) const {
    return first + chunk + (first + chunk >= owner ? 1 : 0);
  }
  std::vector<int> OthersThan(int host) const {
    std::vector<int> others(chunks());
    for (int chunk = 0; chunk < chunks(); ++chunk) others[chunk] = HolderOf(chunk, host);
    return others;
  }

  int first = 0;
  int size = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_GROUP_H_
