#include "pipes.h"

#include <algorithm>

#include "fault.h"

namespace emu {
namespace {

// What the scalar unit spends on handing a call to another pipe.
constexpr double DISPATCH_CYCLES = 4;

}  // namespace

Tick Pipes::Issue(Pipe pipe, Cost cost) {
  ++issued_[pipe];
  if (pipe == S || (pipe == V && ordersVectorCalls_)) {
    finished_[pipe][pipe] = issued_[pipe];
  }
  freeAt_[S] += pipe == S ? 0 : DISPATCH_CYCLES;
  const double start = std::max(freeAt_[pipe], freeAt_[S]);
  const double end = start + cost.busy + cost.latency;
  freeAt_[pipe] = start + cost.busy;
  // The latency of a vector call is work of its pipe. That of a copy is a wait for the memory.
  busy_[pipe] += pipe == V ? end - std::clamp(doneAt_[pipe], start, end) : cost.busy;
  doneAt_[pipe] = std::max(doneAt_[pipe], end);
  return issued_[pipe];
}

double Pipes::EndTime() const {
  return std::max(freeAt_[S], *std::max_element(doneAt_.begin(), doneAt_.end()));
}

double Pipes::StallTime() const {
  return EndTime() - *std::max_element(busy_.begin(), busy_.end());
}

Signal Pipes::SignalOf(Pipe pipe) const {
  Signal signal{finished_[pipe], std::max({doneAt_[pipe], freeAt_[pipe], freeAt_[S]})};
  signal.finished[pipe] = issued_[pipe];
  return signal;
}

void Pipes::Wait(Pipe pipe, const Signal& signal) {
  freeAt_[pipe] = std::max(freeAt_[pipe], signal.time);
  for (int other = 0; other < PIPE_COUNT; ++other) {
    finished_[pipe][other] = std::max(finished_[pipe][other], signal.finished[other]);
    // S hands out all calls, so the later calls of every pipe come after what it has waited for.
    for (int later = 0; pipe == S && other != S && later < PIPE_COUNT; ++later) {
      finished_[later][other] = std::max(finished_[later][other], signal.finished[other]);
    }
  }
}

void Pipes::Barrier(Pipe pipe) {
  if (pipe == PIPE_COUNT) {
    finished_.fill(issued_);
    freeAt_.fill(EndTime());
  } else {
    Wait(pipe, SignalOf(pipe));
  }
}

Pipes::Flag& Pipes::Find(Call call, Pipe from, Pipe to, int32_t id) {
  CheckRange(Fault::INVALID_CALL, call, "the event id", id, 0, USABLE_IDS - 1);
  return flags_[(from * PIPE_COUNT + to) * USABLE_IDS + id];
}

void Pipes::SetFlag(Call call, Pipe from, Pipe to, int32_t id) {
  Flag& flag = Find(call, from, to, id);
  if (flag.set) {
    Raise(Fault::SYNC, call, "the flag is still set by " + Describe(flag.call));
  }
  flag = {true, SignalOf(from), call};
}

void Pipes::WaitFlag(Call call, Pipe from, Pipe to, int32_t id) {
  Flag& flag = Find(call, from, to, id);
  if (!flag.set) {
    Raise(Fault::SYNC, call, "nothing has set the flag, so the core would hang");
  }
  flag.set = false;
  Wait(to, flag.signal);
}

void Pipes::CheckEnd() const {
  for (const Flag& flag : flags_) {
    if (flag.set) {
      Raise(Fault::SYNC, flag.call, "nothing waits for the flag");
    }
  }
}

}  // namespace emu
