// Global memory: the bounds of its tensors, and a record of who touched which bytes in a launch.
#pragma once

#include <vector>

#include "device.h"
#include "pipes.h"
#include "traffic.h"

namespace emu {

// One copy or GetValue, with what its pipe had waited for. Only MTE3 writes global memory.
struct Transfer {
  Issued by;
  int64_t core;
  Clock finished;
};

// Where a transfer goes. The pointers are to its first row.
struct Place {
  const Region* region;
  Rows rows;
  uint8_t* data;       // Null if the region holds no data in this mode.
  uint8_t* arbitrary;  // Null if every byte of the region has a value.
};

class GlobalMemory {
 public:
  explicit GlobalMemory(Mode mode) : mode_(mode) {}

  void Add(Region region);
  void BeginLaunch();
  // Checks and records a transfer.
  Place Access(const Transfer& transfer, Global tensor, const CopyShape& shape);
  // Looks for races, for transfers of one core that may overtake each other, and for holes.
  void EndLaunch();

 private:
  struct Touch {
    uint64_t begin;
    uint64_t end;
    size_t transfer;
  };

  struct Tensor {
    Region region;
    std::vector<uint8_t> arbitrary;
    std::vector<Touch> touches;
    bool written;  // In this launch.
  };

  // Of the tensors that start at `address` or before it, the one that goes furthest.
  struct Start {
    uintptr_t address;
    size_t furthest;
  };

  size_t Find(Call call, Global tensor) const;
  void CheckTouches(Tensor& tensor) const;
  void CheckPair(const Region& region, const Touch& a, const Touch& b) const;

  Mode mode_;
  std::vector<Tensor> tensors_;
  std::vector<Start> starts_;  // Sorted by address.
  std::vector<Transfer> transfers_;
};

}  // namespace emu
