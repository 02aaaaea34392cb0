// A core's four pipes: which work is certain to be over when other work starts, and about when.
//
// The model runs calls in program order. A device need not, so the order that counts is the one
// that flags, queues and barriers establish. Vector clocks track it.
#pragma once

#include <array>

#include "calls.h"
#include "chip.h"

namespace emu {

// The number of a call among those of its pipe, from 1.
using Tick = uint32_t;
// For each pipe, a number of its calls.
using Clock = std::array<Tick, PIPE_COUNT>;

constexpr const char* PIPE_NAMES[PIPE_COUNT] = {"S", "V", "MTE2", "MTE3"};

// In cycles. The pipe can start its next call after `busy`; the result comes `latency` later.
struct Cost {
  double busy;
  double latency;
};

struct Issued {
  Call call;
  Pipe pipe;
  Tick tick;
};

// What a wait establishes, and the cycle at which it ends.
struct Signal {
  Clock finished{};
  double time = 0;
};

class Pipes {
 public:
  explicit Pipes(Soc soc) : ordersVectorCalls_(soc == Soc::ASCEND_950) {}

  // S finishes one call before the next, and so does V on the 950. All other calls overlap.
  Tick Issue(Pipe pipe, Cost cost);

  const Clock& FinishedFor(Pipe pipe) const { return finished_[pipe]; }
  bool Drained(Pipe pipe) const { return finished_[S][pipe] == issued_[pipe]; }
  double EndTime() const;
  double BusyTime(Pipe pipe) const { return busy_[pipe]; }
  // The time for which even the busiest pipe only waited.
  double StallTime() const;

  // The signal that all of the pipe's calls so far are over.
  Signal SignalOf(Pipe pipe) const;
  void Wait(Pipe pipe, const Signal& signal);
  void Barrier(Pipe pipe);
  void SetFlag(Call call, Pipe from, Pipe to, int32_t id);
  void WaitFlag(Call call, Pipe from, Pipe to, int32_t id);
  void CheckEnd() const;

 private:
  static constexpr int32_t USABLE_IDS = 6;

  struct Flag {
    bool set = false;
    Signal signal{};
    Call call{};
  };

  Flag& Find(Call call, Pipe from, Pipe to, int32_t id);

  bool ordersVectorCalls_;
  Clock issued_{};
  std::array<Clock, PIPE_COUNT> finished_{};
  std::array<Flag, PIPE_COUNT * PIPE_COUNT * USABLE_IDS> flags_;
  // Each pipe's timeline, in cycles.
  std::array<double, PIPE_COUNT> freeAt_{};
  std::array<double, PIPE_COUNT> doneAt_{};
  std::array<double, PIPE_COUNT> busy_{};
};

}  // namespace emu
