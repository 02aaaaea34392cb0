// A core, its reports, and the calls that only hand over to a part of the core.
#include "core.h"

#include <cstring>

#include "numbers.h"

namespace emu {
namespace {

constexpr const char* FAULT_NAMES[] = {"buffer overflow",  "misalignment",   "copy parameters",
                                       "outside a tensor", "unwritten data", "queue misuse",
                                       "synchronisation",  "race",           "unwritten output",
                                       "invalid call"};

thread_local Core* running = nullptr;

constexpr uint32_t CALLS_BETWEEN_POLLS = 1 << 16;

}  // namespace

Core& ThisCore() { return *running; }

std::string Describe(Call call) {
  if (call.site.file == nullptr) {
    return call.name;
  }
  const char* slash = std::strrchr(call.site.file, '/');
  return std::string(call.name) + " at " + (slash == nullptr ? call.site.file : slash + 1) + ":" +
         Str(call.site.line);
}

void Raise(Fault fault, int64_t core, Call call, const std::string& detail) {
  throw Report(std::string(FAULT_NAMES[static_cast<int>(fault)]) + ": " +
               (core == NO_CORE ? "all cores" : "core " + Str(core)) + ", " + Describe(call) +
               ": " + detail);
}

void Raise(Fault fault, Call call, const std::string& detail) {
  Raise(fault, ThisCore().index, call, detail);
}

Core::Core(Hardware& shared, int64_t number, int64_t launched)
    : hardware(shared),
      index(number),
      count(launched),
      computes(shared.computes),
      pipes(shared.chip.soc),
      ub(shared.chip, pipes, shared.storage, computes) {
  running = this;
}

Core::~Core() { running = nullptr; }

Issued Core::Issue(Call call, Pipe pipe, Cost cost) {
  if (++hardware.calls % CALLS_BETWEEN_POLLS == 0 && hardware.poll) {
    hardware.poll();
  }
  return {call, pipe, pipes.Issue(pipe, cost)};
}

void Core::CheckEnd() const {
  ub.CheckEnd();
  pipes.CheckEnd();
  if (!saturates) {
    Raise(Fault::INVALID_CALL, KERNEL_END, "the next kernel would inherit a changed CTRL bit 48");
  }
}

int64_t CoreIndex() { return ThisCore().index; }
int64_t CoreCount() { return ThisCore().count; }

void Assert(Call call, bool holds, const char* condition) {
  if (!holds) {
    Raise(Fault::INVALID_CALL, call, std::string(condition) + " is false");
  }
}

uint16_t HalfBits(float value) { return ToHalf(value); }
float HalfValue(uint16_t bits) { return FromHalf(bits); }

void OpenPipe(Call call, void* pipe, int architecture) {
  if (architecture != (ThisCore().IsA2() ? 2201 : 3510)) {
    Raise(Fault::INVALID_CALL, call,
          "the kernel was compiled for another chip, with __NPU_ARCH__ " + Str(architecture));
  }
  if (OpenedPipe() != nullptr) {
    Raise(Fault::INVALID_CALL, call, "another TPipe is alive");
  }
  ThisCore().openPipe = pipe;
}

void* OpenedPipe() { return ThisCore().openPipe; }

void ClosePipe() noexcept {
  ThisCore().openPipe = nullptr;
  Barrier(PIPE_COUNT);
}

void ResetPipe(Call call) {
  for (const Pipe pipe : {V, MTE2, MTE3}) {
    if (!ThisCore().pipes.Drained(pipe)) {
      Raise(Fault::SYNC, call,
            std::string(PIPE_NAMES[pipe]) + " may still be using the buffers that are given up");
    }
  }
  ThisCore().ub.CheckEnd();
  ThisCore().ub.Reset();
}

int NewQueue(Call call, bool inbound, int depth, int buffers, uint32_t bytes) {
  return ThisCore().ub.NewQueue(call, inbound, depth, buffers, bytes);
}
Local NewScratch(Call call, uint32_t bytes) { return ThisCore().ub.NewScratch(call, bytes); }
Local Allocate(Call call, int queue) { return ThisCore().ub.Allocate(call, queue); }
void Enqueue(Call call, int queue, Local tensor) { ThisCore().ub.Enqueue(call, queue, tensor); }
Local Dequeue(Call call, int queue) { return ThisCore().ub.Dequeue(call, queue); }
void Free(Call call, int queue, Local tensor) { ThisCore().ub.Free(call, queue, tensor); }

void SetFlag(Call call, Pipe from, Pipe to, int32_t id) {
  ThisCore().pipes.SetFlag(call, from, to, id);
}
void WaitFlag(Call call, Pipe from, Pipe to, int32_t id) {
  ThisCore().pipes.WaitFlag(call, from, to, id);
}
void Barrier(Pipe pipe) { ThisCore().pipes.Barrier(pipe); }

bool Saturates() { return ThisCore().saturates; }

void SetSaturates(Call call, bool saturate) {
  if (!ThisCore().pipes.Drained(V)) {
    Raise(Fault::SYNC, call, "V may still be running calls that depend on the bit");
  }
  ThisCore().saturates = saturate;
}

}  // namespace emu
