#include "global_memory.h"

#include <algorithm>

#include "fault.h"

namespace emu {
namespace {

bool Writable(const Region& region) { return region.use != Use::INPUT && region.use != Use::TABLE; }

}  // namespace

void GlobalMemory::Add(Region region) {
  const bool unwritten = region.use == Use::OUTPUT || region.use == Use::WORKSPACE;
  std::vector<uint8_t> arbitrary(unwritten && mode_ == Mode::RUN ? region.bytes : 0, 1);
  tensors_.push_back({std::move(region), std::move(arbitrary), {}, false});
}

void GlobalMemory::BeginLaunch() {
  if (starts_.size() == tensors_.size()) {
    return;
  }
  starts_.clear();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    starts_.push_back({tensors_[i].region.address, i});
  }
  std::stable_sort(starts_.begin(), starts_.end(),
                   [](const Start& a, const Start& b) { return a.address < b.address; });
  // Of two that end together the writable one counts, so that all accesses to it are recorded.
  const auto rank = [this](const Start& start) {
    const Region& region = tensors_[start.furthest].region;
    return std::pair(region.address + region.bytes, Writable(region));
  };
  for (size_t i = 1; i < starts_.size(); ++i) {
    if (rank(starts_[i]) <= rank(starts_[i - 1])) {
      starts_[i].furthest = starts_[i - 1].furthest;
    }
  }
}

size_t GlobalMemory::Find(Call call, Global tensor) const {
  const auto after = std::upper_bound(
      starts_.begin(), starts_.end(), tensor.base,
      [](uintptr_t address, const Start& start) { return address < start.address; });
  if (after != starts_.begin()) {
    const size_t index = after[-1].furthest;
    if (tensor.base - tensors_[index].region.address < tensors_[index].region.bytes) {
      return index;
    }
  }
  Raise(Fault::OUTSIDE, call,
        tensor.base == 0 ? "the address is null" : "the address is in none of the tensors");
}

Place GlobalMemory::Access(const Transfer& transfer, Global global, const CopyShape& shape) {
  const Call call = transfer.by.call;
  const size_t index = Find(call, global);
  Tensor& tensor = tensors_[index];
  const Region& region = tensor.region;
  const bool write = transfer.by.pipe == MTE3;
  if (write && !Writable(region)) {
    Raise(Fault::OUTSIDE, call, "writes to " + region.name + ", which is no output");
  }
  const uint64_t begin = global.base - region.address + global.offset;
  const uint64_t pitch = shape.rowBytes + shape.globalGap;
  const uint64_t extent = (shape.rows - 1) * pitch + shape.rowBytes;
  if (begin > region.bytes || extent > region.bytes - begin) {
    Raise(Fault::OUTSIDE, call,
          "touches bytes " + Str(static_cast<int64_t>(begin)) + " to " +
              Str(static_cast<int64_t>(begin + extent)) + " of " + region.name + ", which has " +
              Str(region.bytes));
  }
  const Rows rows = shape.globalGap == 0 ? Rows{index, begin, 1, extent, extent}
                                         : Rows{index, begin, shape.rows, shape.rowBytes, pitch};
  if (mode_ != Mode::COUNT && Writable(region)) {
    for (uint64_t row = 0; row < rows.count; ++row) {
      const uint64_t start = begin + row * pitch;
      tensor.touches.push_back({start, start + rows.bytes, transfers_.size()});
    }
    transfers_.push_back(transfer);
    tensor.written |= write;
  }
  const bool holdsData = mode_ == Mode::RUN || region.use == Use::TABLE;
  return {&region, rows, holdsData ? reinterpret_cast<uint8_t*>(region.address + begin) : nullptr,
          tensor.arbitrary.empty() ? nullptr : tensor.arbitrary.data() + begin};
}

void GlobalMemory::CheckPair(const Region& region, const Touch& a, const Touch& b) const {
  const Transfer& first = transfers_[std::min(a.transfer, b.transfer)];
  const Transfer& second = transfers_[std::max(a.transfer, b.transfer)];
  const bool sameCore = first.core == second.core;
  // GetValue reads through a cache that copies do not update, so no wait makes it see one.
  const bool stale = second.by.pipe == S;
  if ((first.by.pipe != MTE3 && second.by.pipe != MTE3) ||
      (sameCore && !stale && first.by.tick <= second.finished[first.by.pipe])) {
    return;
  }
  const auto verb = [](const Transfer& one) { return one.by.pipe == MTE3 ? "writes" : "reads"; };
  Raise(sameCore ? Fault::SYNC : Fault::RACE, second.core, second.by.call,
        std::string(verb(second)) + " byte " + Str(std::max(a.begin, b.begin)) + " of " +
            region.name + ", which core " + Str(first.core) + " " + verb(first) + " in " +
            Describe(first.by.call));
}

void GlobalMemory::CheckTouches(Tensor& tensor) const {
  std::vector<Touch>& touches = tensor.touches;
  std::stable_sort(touches.begin(), touches.end(),
                   [](const Touch& a, const Touch& b) { return a.begin < b.begin; });
  uint64_t covered = 0;
  for (auto touch = touches.begin(); touch != touches.end(); ++touch) {
    for (auto next = touch + 1; next != touches.end() && next->begin < touch->end; ++next) {
      CheckPair(tensor.region, *touch, *next);
    }
    if (transfers_[touch->transfer].by.pipe == MTE3 && touch->begin <= covered) {
      covered = std::max(covered, touch->end);
    }
  }
  if (tensor.region.use == Use::OUTPUT && covered < tensor.region.bytes) {
    Raise(Fault::UNWRITTEN_OUTPUT, NO_CORE, KERNEL_END,
          "no copy wrote byte " + Str(covered) + " of " + tensor.region.name);
  }
}

void GlobalMemory::EndLaunch() {
  for (Tensor& tensor : tensors_) {
    const bool output = tensor.region.use == Use::OUTPUT;
    if (mode_ != Mode::COUNT && (tensor.written || output)) {
      CheckTouches(tensor);
    }
    if (output) {
      tensor.region.use = Use::IN_PLACE;
    }
    tensor.touches.clear();
    tensor.written = false;
  }
  transfers_.clear();
}

}  // namespace emu
