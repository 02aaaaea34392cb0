// Tensors, queues and the pipe. Part of kernel_operator.h.
#pragma once

namespace AscendC {
inline namespace EMU_CHIP_NAMESPACE {

enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };

template <typename T>
struct GlobalTensor {
  void SetGlobalBuffer(__gm__ T* address) { view = {reinterpret_cast<uintptr_t>(address)}; }
  // The device does not check the size. The model checks the bounds of the whole tensor.
  void SetGlobalBuffer(__gm__ T* address, uint64_t) { SetGlobalBuffer(address); }
  void SetL2CacheHint(CacheMode mode) { view.bypassesL2 = mode == CacheMode::CACHE_MODE_DISABLE; }
  GlobalTensor operator[](uint64_t index) const {
    return {{view.base, view.offset + index * sizeof(T), view.bypassesL2}};
  }
  T GetValue(uint64_t index, EMU_SITE) const {
    T value{};
    emu::ReadScalar({"GetValue", site}, (*this)[index].view, &value, sizeof value);
    return value;
  }

  emu::Global view;
};

template <typename T>
struct LocalTensor {
  LocalTensor operator[](uint32_t index) const {
    return {{view.buffer, view.lease, view.offset + uint64_t{index} * sizeof(T)}};
  }
  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {view};
  }
  T GetValue(uint32_t index, EMU_SITE) const {
    T value{};
    emu::ReadScalar({"GetValue", site}, (*this)[index].view, &value, sizeof value);
    return value;
  }
  void SetValue(uint32_t index, T value, EMU_SITE) const {
    emu::WriteScalar({"SetValue", site}, (*this)[index].view, &value, sizeof value);
  }

  emu::Local view;
};

enum class TPosition { VECIN, VECOUT, VECCALC };
using QuePosition = TPosition;
using TEventID = int8_t;

// The digits are the pipe that signals and the pipe that waits.
enum class HardEvent {
  S_V = 0x01,
  S_MTE2 = 0x02,
  S_MTE3 = 0x03,
  V_S = 0x10,
  V_MTE2 = 0x12,
  V_MTE3 = 0x13,
  MTE2_S = 0x20,
  MTE2_V = 0x21,
  MTE2_MTE3 = 0x23,
  MTE3_S = 0x30,
  MTE3_V = 0x31,
  MTE3_MTE2 = 0x32,
};

template <TPosition POSITION, int32_t DEPTH>
class TQue {
  static_assert(POSITION != TPosition::VECCALC && DEPTH > 0);

 public:
  template <typename T>
  LocalTensor<T> AllocTensor(EMU_SITE) {
    return {emu::Allocate({"AllocTensor", site}, id_)};
  }
  template <typename T>
  void EnQue(const LocalTensor<T>& tensor, EMU_SITE) {
    emu::Enqueue({"EnQue", site}, id_, tensor.view);
  }
  template <typename T>
  LocalTensor<T> DeQue(EMU_SITE) {
    return {emu::Dequeue({"DeQue", site}, id_)};
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor, EMU_SITE) {
    emu::Free({"FreeTensor", site}, id_, tensor.view);
  }

 private:
  friend class TPipe;
  int id_ = -1;
};

template <TPosition POSITION>
class TBuf {
  static_assert(POSITION == TPosition::VECCALC);

 public:
  template <typename T>
  LocalTensor<T> Get() {
    return {view_};
  }

 private:
  friend class TPipe;
  emu::Local view_;
};

class TPipe {
 public:
  TPipe(EMU_SITE) { emu::OpenPipe({"TPipe", site}, this, EMU_ARCHITECTURE); }
  TPipe(const TPipe&) = delete;
  ~TPipe() { emu::ClosePipe(); }

  template <TPosition POSITION, int32_t DEPTH>
  bool InitBuffer(TQue<POSITION, DEPTH>& queue, uint8_t buffers, uint32_t bytes, EMU_SITE) {
    queue.id_ =
        emu::NewQueue({"InitBuffer", site}, POSITION == TPosition::VECIN, DEPTH, buffers, bytes);
    return true;
  }
  template <TPosition POSITION>
  bool InitBuffer(TBuf<POSITION>& buffer, uint32_t bytes, EMU_SITE) {
    buffer.view_ = emu::NewScratch({"InitBuffer", site}, bytes);
    return true;
  }
  // Gives up all buffers. It waits for no pipe.
  void Reset(EMU_SITE) { emu::ResetPipe({"Reset", site}); }
  // It reserves nothing, so every call gives the same id.
  TEventID FetchEventID(HardEvent) { return 0; }
};

inline TPipe* GetTPipePtr() { return static_cast<TPipe*>(emu::OpenedPipe()); }

}  // namespace EMU_CHIP_NAMESPACE
}  // namespace AscendC
