// Reads and writes of the unified buffer: their bounds, and their order among the pipes.
#include <algorithm>

#include "fault.h"
#include "unified_buffer.h"

namespace emu {
namespace {

// Calls visit(begin, end) for each run of bytes in a footprint that starts at `start`.
template <typename Visit>
void ForEachRun(const Footprint& footprint, uint64_t start, Visit visit) {
  if (footprint.Gapless() && footprint.pitch <= footprint.bytes) {
    return visit(start, start + footprint.Reach());
  }
  for (uint64_t repeat = 0; repeat < footprint.repeats; ++repeat, start += footprint.pitch) {
    if (footprint.Gapless() || footprint.blockPitch == 0) {
      visit(start, start + footprint.RepeatReach());
      continue;
    }
    for (uint64_t done = 0; done < footprint.bytes; done += BLOCK) {
      const uint64_t begin = start + done / BLOCK * footprint.blockPitch;
      visit(begin, begin + std::min(BLOCK, footprint.bytes - done));
    }
  }
}

}  // namespace

Span UnifiedBuffer::Check(const Issued& by, const Footprint& footprint, bool write) {
  const Local tensor = footprint.at;
  const Buffer& buffer = Held(by.call, tensor);
  if (const uint64_t excess = tensor.offset & (footprint.alignment - 1)) {
    Raise(Fault::MISALIGNED, by.call,
          "an operand starts " + Str(excess) + " bytes into a " + Str(footprint.alignment) +
              "-byte block");
  }
  if (const uint64_t end = tensor.offset + footprint.Reach(); end > buffer.bytes) {
    Raise(Fault::OVERFLOWN, by.call,
          std::string(write ? "writes" : "reads") + " up to byte " + Str(end) + " of a buffer of " +
              Str(buffer.bytes));
  }
  const uint64_t start = Address(tensor);
  if (!computes_) {
    return {storage_.data.data() + start, nullptr};
  }
  CheckOrder(by, footprint, write);
  return {storage_.data.data() + start, storage_.arbitrary.data() + start};
}

void UnifiedBuffer::CheckOrder(const Issued& by, const Footprint& footprint, bool write) const {
  const Buffer& buffer = buffers_[footprint.at.buffer];
  const Clock& finished = pipes_.FinishedFor(by.pipe);
  // Everything must come after earlier writes, and a write after earlier reads too.
  for (int wrote = 1; wrote >= (write ? 0 : 1); --wrote) {
    for (int other = 0; other < PIPE_COUNT; ++other) {
      const Tick over = finished[other];
      if (buffer.latest[wrote][other] <= over) {
        continue;
      }
      const Tick* ticks = storage_.lastAccess[wrote][other].data();
      ForEachRun(footprint, Address(footprint.at), [&](uint64_t begin, uint64_t end) {
        const Tick* last = ticks + RoundToBlocks(end) / BLOCK;
        const Tick* found =
            std::find_if(ticks + begin / BLOCK, last, [over](Tick tick) { return tick > over; });
        if (found != last) {
          Raise(Fault::SYNC, by.call,
                std::string(PIPE_NAMES[by.pipe]) + (write ? " writes" : " reads") + " byte " +
                    Str((found - ticks) * BLOCK) + " of the unified buffer, which " +
                    PIPE_NAMES[other] + " may still be " + (wrote ? "writing" : "reading") +
                    (other == by.pipe
                         ? std::string("; it needs PipeBarrier<PIPE_") + PIPE_NAMES[other] + ">()"
                         : ""));
        }
      });
    }
  }
}

void UnifiedBuffer::Record(const Issued& by, const Footprint& footprint, bool write) {
  Buffer& buffer = buffers_[footprint.at.buffer];
  if (!computes_) {
    if (write && footprint.at.offset < buffer.writtenBytes) {
      uint8_t* data = storage_.data.data();
      ForEachRun(footprint, Address(footprint.at),
                 [data](uint64_t begin, uint64_t end) { std::fill(data + begin, data + end, 0); });
    }
    return;
  }
  buffer.latest[write][by.pipe] = by.tick;
  buffer.accessedBytes = std::max(buffer.accessedBytes, footprint.at.offset + footprint.Reach());
  if (write) {
    KeepValues(footprint);
  }
  Tick* ticks = storage_.lastAccess[write][by.pipe].data();
  ForEachRun(footprint, Address(footprint.at),
             [ticks, tick = by.tick](uint64_t begin, uint64_t end) {
               std::fill(ticks + begin / BLOCK, ticks + RoundToBlocks(end) / BLOCK, tick);
             });
}

Span UnifiedBuffer::Access(const Issued& by, const Footprint& footprint, bool write) {
  const Span span = Check(by, footprint, write);
  Record(by, footprint, write);
  return span;
}

void UnifiedBuffer::KeepValues(const Footprint& footprint) {
  Buffer& buffer = buffers_[footprint.at.buffer];
  buffer.writtenBytes = std::max(buffer.writtenBytes, footprint.at.offset + footprint.Reach());
}

bool UnifiedBuffer::InInboundQueue(Local tensor) const {
  const Buffer& buffer = buffers_[tensor.buffer];
  return buffer.state != State::SCRATCH && queues_[buffer.queue].producer == MTE2;
}

}  // namespace emu
