// Copies in both directions, and the scalar unit's reads and writes.
#include <algorithm>
#include <cstring>

#include "core.h"

namespace emu {
namespace {

constexpr uint64_t LOAD_BYTES_PER_CYCLE = 64;
constexpr uint64_t DATA_CACHE_LINE = 64;

void CheckField(Call call, const char* field, int64_t value, int64_t low, int64_t high) {
  CheckRange(Fault::COPY_RANGE, call, field, value, low, high);
}

// Checks the parameters and counts the call. False if it has nothing to move.
bool Begin(Core& core, Call call, const CopyShape& shape, Pipe pipe) {
  CheckField(call, "blockCount", shape.rows, 0, 4095);
  CheckField(call, "blockLen", shape.rowBytes, 0, 2097151);
  CheckField(call, "the stride in global memory", shape.globalGap,
             pipe == MTE2 ? -int64_t{shape.rowBytes} : 0, (int64_t{1} << 40) - 1);
  CheckField(call, "the stride in the unified buffer", shape.localGap, 0, 65535);
  CheckField(call, "rsv", shape.reserved, 0, 0);
  if (shape.rowBytes % shape.elementBytes != 0) {
    Raise(Fault::COPY_RANGE, call,
          "blockLen must be a multiple of " + Str(shape.elementBytes) + ", got " +
              Str(shape.rowBytes));
  }
  Stats& stats = core.hardware.stats;
  const uint64_t bytes = uint64_t{shape.rows} * shape.rowBytes;
  ++stats.copies;
  (pipe == MTE2 ? stats.gmBytesRead : stats.gmBytesWritten) += bytes;
  return bytes != 0;
}

// A copy that has been checked, recorded and timed, and has only its bytes left to move.
struct Copy {
  // A row takes `localBytes` in the unified buffer, with its padding.
  Copy(Core& core, Call call, Pipe pipe, Local local, Global global, const CopyShape& shape,
       uint64_t localBytes)
      : footprint{local, localBytes, shape.rows, localBytes + shape.localGap * BLOCK},
        globalPitch(shape.rowBytes + shape.globalGap) {
    const Timing& timing = core.hardware.chip.timing;
    const uint64_t rate = pipe == MTE2 ? LOAD_BYTES_PER_CYCLE : timing.storeBytesPerCycle;
    const double cycles = static_cast<double>(shape.rows * std::max(localBytes, rate)) / rate;
    const Issued by = core.Issue(
        call, pipe, {std::max(cycles, timing.copyIntervalCycles), timing.copyLatencyCycles});
    place = core.hardware.gm.Access({by, core.index, core.pipes.FinishedFor(pipe)}, global, shape);
    span = core.ub.Access(by, footprint, pipe == MTE2);
    core.hardware.traffic.Add(place.rows, pipe == MTE3, global.bypassesL2);
  }

  Footprint footprint;
  uint64_t globalPitch;
  Place place;
  Span span;
};

void Pad(Span span, uint64_t bytes, const void* value, uint32_t elementBytes) {
  std::memset(span.data, POISON, bytes);
  std::memset(span.arbitrary, value == nullptr, bytes);
  for (uint64_t done = 0; value != nullptr && done < bytes; done += elementBytes) {
    std::memcpy(span.data + done, value, elementBytes);
  }
}

// A scalar can steer the kernel anywhere, so an arbitrary one is reported at once.
void CheckWritten(Call call, const uint8_t* arbitrary, uint32_t bytes) {
  if (arbitrary != nullptr && std::memchr(arbitrary, 1, bytes) != nullptr) {
    Raise(Fault::UNWRITTEN_DATA, call, "the value comes from memory that nothing wrote");
  }
}

Rows ReadGlobal(Core& core, const Issued& by, Global src, void* value, uint32_t bytes) {
  const Place place = core.hardware.gm.Access({by, core.index, core.pipes.FinishedFor(S)}, src,
                                              {1, bytes, 0, 0, 0, bytes});
  CheckWritten(by.call, place.arbitrary, bytes);
  if (place.data != nullptr) {
    std::memcpy(value, place.data, bytes);
  }
  return place.rows;
}

Issued IssueScalar(Core& core, Call call, double extraCycles = 0) {
  return core.Issue(call, S, {core.hardware.chip.timing.scalarAccessCycles + extraCycles, 0});
}

}  // namespace

void Load(Call call, Local dst, Global src, CopyShape shape, Padding padding) {
  Core& core = ThisCore();
  CheckField(call, "leftPadding", padding.leftElements, 0, BLOCK / shape.elementBytes);
  CheckField(call, "rightPadding", padding.rightElements, 0, BLOCK / shape.elementBytes);
  if (!Begin(core, call, shape, MTE2)) {
    return;
  }
  const uint64_t left = padding.leftElements * shape.elementBytes;
  const uint64_t end = left + shape.rowBytes;
  const uint64_t padded = RoundToBlocks(end + padding.rightElements * shape.elementBytes);
  const Copy copy(core, call, MTE2, dst, src, shape, padded);
  if (core.IsA2() && !core.ub.InInboundQueue(dst)) {
    Raise(Fault::INVALID_CALL, call, "on A2 a load must go to a tensor of a VECIN queue");
  }
  if (copy.place.data == nullptr) {
    return;
  }
  core.ub.KeepValues(copy.footprint);
  // If no padding is asked for, the rest of the last block does not get the value.
  const void* value = padding.leftElements + padding.rightElements == 0 ? nullptr : padding.value;
  for (uint64_t row = 0; row < shape.rows; ++row) {
    const uint64_t from = row * copy.globalPitch;
    const uint64_t to = row * copy.footprint.pitch;
    std::memcpy(copy.span.data + to + left, copy.place.data + from, shape.rowBytes);
    if (!core.computes) {
      continue;
    }
    const Span span = copy.span + to;
    if (copy.place.arbitrary == nullptr) {
      std::memset(span.arbitrary + left, 0, shape.rowBytes);
    } else {
      std::memcpy(span.arbitrary + left, copy.place.arbitrary + from, shape.rowBytes);
    }
    Pad(span, left, value, shape.elementBytes);
    Pad(span + end, padded - end, value, shape.elementBytes);
  }
}

void Store(Call call, Global dst, Local src, CopyShape shape) {
  Core& core = ThisCore();
  if (!Begin(core, call, shape, MTE3)) {
    return;
  }
  const Copy copy(core, call, MTE3, src, dst, shape, RoundToBlocks(shape.rowBytes));
  const Place& place = copy.place;
  for (uint64_t row = 0; core.computes && row < shape.rows; ++row) {
    const Span span = copy.span + row * copy.footprint.pitch;
    const uint64_t to = row * copy.globalPitch;
    const auto* mark = static_cast<uint8_t*>(std::memchr(span.arbitrary, 1, shape.rowBytes));
    if (mark != nullptr && place.region->use != Use::WORKSPACE) {
      Raise(Fault::UNWRITTEN_DATA, call,
            "byte " + Str(place.rows.begin + to + (mark - span.arbitrary)) + " of " +
                place.region->name + " would come from memory that nothing wrote");
    }
    std::memcpy(place.data + to, span.data, shape.rowBytes);
    if (place.arbitrary != nullptr) {
      std::memcpy(place.arbitrary + to, span.arbitrary, shape.rowBytes);
    }
  }
}

void ReadArgument(Call call, Global src, void* value, uint32_t bytes) {
  ReadGlobal(ThisCore(), {call, S, 0}, src, value, bytes);
}

void ReadScalar(Call call, Global src, void* value, uint32_t bytes) {
  Core& core = ThisCore();
  const Rows rows = ReadGlobal(core, IssueScalar(core, call), src, value, bytes);
  const std::pair line(rows.region, rows.begin / DATA_CACHE_LINE);
  if (std::exchange(core.cachedLine, line) != line) {
    IssueScalar(core, call, core.hardware.chip.timing.copyLatencyCycles);
  }
  core.hardware.stats.gmBytesRead += bytes;
}

void ReadScalar(Call call, Local src, void* value, uint32_t bytes) {
  Core& core = ThisCore();
  const Span span = core.ub.Access(IssueScalar(core, call), {src, bytes, 1, 0, BLOCK, 1}, false);
  CheckWritten(call, span.arbitrary, bytes);
  std::memcpy(value, span.data, bytes);
}

void WriteScalar(Call call, Local dst, const void* value, uint32_t bytes) {
  Core& core = ThisCore();
  const Footprint footprint{dst, bytes, 1, 0, BLOCK, 1};
  const Span span = core.ub.Access(IssueScalar(core, call), footprint, true);
  core.ub.KeepValues(footprint);
  std::memcpy(span.data, value, bytes);
  if (core.computes) {
    std::memset(span.arbitrary, 0, bytes);
  }
}

}  // namespace emu
