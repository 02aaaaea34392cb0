#include "vector_call.h"

#include <algorithm>

namespace emu {
namespace {

// The 950 runs a masked call as a loop with a memory barrier in each turn, unless the kernel is
// compiled with NO_OVERLAP_IN_MULTI_REPEAT. This is the latency of a load, an add and a store.
constexpr double BARRIER_CYCLES = 9 + 7 + 9;
// On A2, for a count that leaves a repeat partly used.
constexpr double TAIL_CYCLES = 16;
// On A2, two sources are read at the same time only if they lie in different groups of banks.
constexpr uint64_t BANK_PERIOD = 512;

uint64_t BlockOf(const Footprint& footprint, uint64_t repeat, uint64_t block) {
  return (footprint.at.offset + repeat * footprint.pitch + block * footprint.blockPitch) / BLOCK;
}

}  // namespace

VectorCall::VectorCall(Call call, const VectorKind& kind, Extent extent, uint64_t widestBytes)
    : core_(ThisCore()), call_(call), kind_(kind), extent_(extent), widestBytes_(widestBytes) {
  if (extent.form != Extent::COUNT) {
    CheckRange(Fault::INVALID_CALL, call, "mask", extent.elements, 1, REPEAT_BYTES / widestBytes);
    CheckRange(Fault::INVALID_CALL, call, "repeatTime", extent.repeats, 1, 255);
  } else if (extent.elements <= 0) {
    Raise(Fault::INVALID_CALL, call, "count must be positive, got " + Str(extent.elements));
  }
}

Footprint VectorCall::FootprintOf(Operand operand, uint64_t elementBytes) const {
  CheckRange(Fault::INVALID_CALL, call_, "a block stride", operand.blockStride, 0, 65535);
  CheckRange(Fault::INVALID_CALL, call_, "a repeat stride", operand.repeatStride, 0, 65535);
  return {operand.at, extent_.elements * elementBytes, static_cast<uint64_t>(extent_.repeats),
          operand.repeatStride * BLOCK, operand.blockStride * BLOCK};
}

Cost VectorCall::CostOf() const {
  const uint64_t bytes = extent_.elements * widestBytes_;
  const auto repeats =
      static_cast<double>(extent_.repeats * ((bytes + REPEAT_BYTES - 1) / REPEAT_BYTES));
  if (!core_.IsA2()) {
    const bool barriers = extent_.form == Extent::MASK && kind_.overlap != VectorKind::REDUCES &&
                          kind_.overlap != VectorKind::NEVER;
    const Rate rate = kind_.on950;
    return {repeats * std::max(rate.perRepeat, barriers ? BARRIER_CYCLES : 0) + rate.fixed, 0};
  }
  double perRepeat = kind_.onA2.perRepeat;
  if (kind_.overlap == VectorKind::ACCUMULATES &&
      (core_.ub.Address(footprints_[1].at) - core_.ub.Address(footprints_[2].at)) % BANK_PERIOD ==
          BANK_PERIOD / 2) {
    perRepeat /= 2;
  }
  const bool tail = extent_.form == Extent::COUNT && bytes % REPEAT_BYTES != 0;
  return {repeats * perRepeat + (tail ? TAIL_CYCLES : 0), kind_.onA2.fixed};
}

bool VectorCall::Begin(const Footprint& dst, std::initializer_list<Footprint> sources) {
  footprints_[0] = dst;
  std::copy(sources.begin(), sources.end(), footprints_ + 1);
  operands_ = 1 + sources.size();
  if (dst.blockPitch == 0 && dst.bytes > BLOCK) {
    Raise(Fault::INVALID_CALL, call_, "the destination's block stride must not be 0");
  }
  for (size_t i = 1; i <= operands_; ++i) {
    const size_t operand = i % operands_;  // The destination comes last.
    spans_[operand] = core_.ub.Check({call_, V, 0}, footprints_[operand], operand == 0);
  }
  const Issued by = core_.Issue(call_, V, CostOf());
  ++core_.hardware.stats.vectorCalls;
  for (size_t operand = 1; operand < operands_; ++operand) {
    CheckOverlap(operand);
    core_.ub.Record(by, footprints_[operand], false);
  }
  core_.ub.Record(by, dst, true);
  return core_.computes;
}

// Within a repeat, the destination is the source or is apart from it. No repeat reads what an
// earlier one wrote, except that the second source of some calls may accumulate.
void VectorCall::CheckOverlap(size_t source) const {
  const Footprint& dst = footprints_[0];
  const Footprint& src = footprints_[source];
  if (dst.at.buffer != src.at.buffer || dst.at.offset >= src.at.offset + src.Reach() ||
      src.at.offset >= dst.at.offset + dst.Reach()) {
    return;
  }
  const auto coincide = [&](uint64_t repeat) {
    return kind_.overlap != VectorKind::NEVER &&
           dst.at.offset + repeat * dst.pitch == src.at.offset + repeat * src.pitch &&
           (kind_.overlap == VectorKind::REDUCES ||
            (dst.bytes == src.bytes && (dst.blockPitch == src.blockPitch || dst.bytes <= BLOCK)));
  };
  const char* const partly = "the destination overlaps a source without being it";
  if (extent_.form == Extent::COUNT) {
    if (!coincide(0)) {
      Raise(Fault::INVALID_CALL, call_, partly);
    }
    return;
  }
  const bool accumulates = kind_.overlap == VectorKind::ACCUMULATES && source == 2 &&
                           (dst.pitch == 0 || src.pitch == 0) && extent_.form == Extent::MASK;
  const bool inPlace = coincide(0) && dst.pitch == src.pitch;
  if (!core_.computes || (inPlace && (accumulates || dst.pitch >= src.RepeatReach()))) {
    return;
  }
  // For each block from the destination's first, the latest repeat that wrote it, from 1.
  const uint64_t first = dst.at.offset / BLOCK;
  std::vector<uint8_t> writer(dst.Reach() / BLOCK + 2);
  for (uint64_t repeat = 0; repeat < dst.repeats; ++repeat) {
    const auto check = [&](const char* problem, auto wrong) {
      for (uint64_t block = 0; block * BLOCK < src.bytes; ++block) {
        const uint64_t index = BlockOf(src, repeat, block) - first;
        if (index < writer.size() && wrong(writer[index])) {
          Raise(Fault::INVALID_CALL, call_, problem);
        }
      }
    };
    check("a repeat reads what an earlier one wrote",
          [&](uint8_t by) { return by != 0 && !accumulates; });
    for (uint64_t block = 0; block * BLOCK < dst.bytes; ++block) {
      writer[BlockOf(dst, repeat, block) - first] = static_cast<uint8_t>(repeat + 1);
    }
    check(partly, [&](uint8_t by) { return by == repeat + 1 && !coincide(repeat); });
  }
}

Span VectorCall::Gather(size_t operand, int64_t repeat) {
  if (operand >= operands_) {
    return {};
  }
  const Footprint& footprint = footprints_[operand];
  const Span span = spans_[operand] + repeat * footprint.pitch;
  if (footprint.Gapless()) {
    return span;
  }
  const Span gathered{gathered_[operand][0], gathered_[operand][1]};
  for (uint64_t block = 0; operand != 0 && block * BLOCK < footprint.bytes; ++block) {
    const Span from = span + block * footprint.blockPitch;
    std::memcpy(gathered.data + block * BLOCK, from.data, BLOCK);
    std::memcpy(gathered.arbitrary + block * BLOCK, from.arbitrary, BLOCK);
  }
  return gathered;
}

void VectorCall::Scatter(int64_t repeat) {
  const Footprint& dst = footprints_[0];
  for (uint64_t done = 0; !dst.Gapless() && done < dst.bytes; done += BLOCK) {
    const Span to = spans_[0] + (repeat * dst.pitch + done / BLOCK * dst.blockPitch);
    const uint64_t bytes = std::min(BLOCK, dst.bytes - done);
    std::memcpy(to.data, gathered_[0][0] + done, bytes);
    std::memcpy(to.arbitrary, gathered_[0][1] + done, bytes);
  }
}

}  // namespace emu
