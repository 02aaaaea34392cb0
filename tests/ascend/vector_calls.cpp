// Makes one named call on two tensors of 2 KiB, and stores a third that starts as a copy of `out`.
#include <string_view>

#include "kernel_operator.h"

using namespace AscendC;

constexpr uint32_t BYTES = 2048;

#if __NPU_ARCH__ == 3510
constexpr DivConfig EXACT_DIV{DivAlgo::PRECISION_0ULP_FTZ_FALSE};
constexpr SqrtConfig EXACT_SQRT{SqrtAlgo::PRECISION_0ULP_FTZ_FALSE};
#endif

template <typename T>
GlobalTensor<T> Global(T* address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(address);
  return tensor;
}

template <typename T>
void Arithmetic(std::string_view call, LocalTensor<T> dst, LocalTensor<T> a, LocalTensor<T> b) {
  constexpr int32_t COUNT = BYTES / sizeof(T);
  if (call == "Add") Add(dst, a, b, COUNT);
  if (call == "Sub") Sub(dst, a, b, COUNT);
  if (call == "Mul") Mul(dst, a, b, COUNT);
  if (call == "Max") Max(dst, a, b, COUNT);
  if (call == "Min") Min(dst, a, b, COUNT);
  if (call == "Adds") Adds(dst, a, T(3), COUNT);
  if (call == "Muls") Muls(dst, a, T(3), COUNT);
  if (call == "Maxs") Maxs(dst, a, T(3), COUNT);
  if (call == "Mins") Mins(dst, a, T(3), COUNT);
  if (call == "Duplicate") Duplicate(dst, T(3), COUNT);
}

void OnIntegers(std::string_view call, LocalTensor<int32_t> dst, LocalTensor<int32_t> a) {
  if (call == "ShiftLeft") ShiftLeft(dst, a, 5, 512);
  if (call == "ShiftRight") ShiftRight(dst, a, 5, 512);
  if (call == "unsigned ShiftRight") {
    ShiftRight(dst.ReinterpretCast<uint32_t>(), a.ReinterpretCast<uint32_t>(), 5U, 512);
  }
  if (call == "short Muls") {
    Muls(dst.ReinterpretCast<int16_t>(), a.ReinterpretCast<int16_t>(), int16_t{12345}, 1024);
  }
  if (call == "CreateVecIndex") CreateVecIndex(dst, -7, 512);
  if (call == "Cast") Cast(dst.ReinterpretCast<float>(), a, RoundMode::CAST_RINT, 512);
}

template <typename T>
void OnTwo(std::string_view call, LocalTensor<T> dst, LocalTensor<T> a, LocalTensor<uint32_t> b) {
  if (call == "Gather") Gather(dst, a, b, 0, 512);
  if (call == "And") {
    And(dst.template ReinterpretCast<uint16_t>(), a.template ReinterpretCast<uint16_t>(),
        b.ReinterpretCast<uint16_t>(), 1024);
  }
}

void CastThroughInt8(LocalTensor<half> dst, LocalTensor<half> a, LocalTensor<int8_t> narrow) {
  Cast(narrow, a, RoundMode::CAST_RINT, 1024);
  PipeBarrier<PIPE_V>();
  Cast(dst, narrow, RoundMode::CAST_NONE, 1024);
}

template <typename T>
void CastThrough(LocalTensor<float> dst, LocalTensor<float> a, LocalTensor<T> narrow,
                 RoundMode mode = RoundMode::CAST_RINT) {
  Cast(narrow, a, mode, 512);
  PipeBarrier<PIPE_V>();
  Cast(dst, narrow, RoundMode::CAST_NONE, 512);
}

// The strided calls take the tensors as 16 rows of 32 floats, and use 21 columns.
void OnFloats(std::string_view call, LocalTensor<float> dst, LocalTensor<float> a,
              LocalTensor<float> b) {
  if (call == "Abs") Abs(dst, a, 512);
  if (call == "Div") Div(dst, a, b, 512);
  if (call == "Sqrt") Sqrt(dst, a, 512);
  if (call == "Exp") Exp(dst, a, 512);
#if __NPU_ARCH__ == 3510
  if (call == "exact Div") Div<float, EXACT_DIV>(dst, a, b, 512);
  if (call == "exact Sqrt") Sqrt<float, EXACT_SQRT>(dst, a, 512);
#endif
  if (call == "through half") CastThrough(dst, a, b.ReinterpretCast<half>());
  if (call == "through bfloat16") CastThrough(dst, a, b.ReinterpretCast<bfloat16_t>());
  if (call == "truncate") CastThrough(dst, a, b.ReinterpretCast<half>(), RoundMode::CAST_TRUNC);
  if (call == "to odd") CastThrough(dst, a, b.ReinterpretCast<half>(), RoundMode::CAST_ODD);
  if (call == "Axpy") Axpy(dst, a, 0.1F, 512);
  if (call == "MulAddDst") MulAddDst(dst, a, b, 512);
  if (call == "max of rows") {
    WholeReduceMax(dst[1], a, 21, 16, 2, 1, 4, ReduceOrder::ORDER_ONLY_VALUE);
  }
  if (call == "max of blocks") BlockReduceMax(dst, a, 16, 21, 4, 1, 4);
  if (call == "scale rows") {
    Brcb(b[256], b, 2, {1, 8});
    PipeBarrier<PIPE_V>();
    Mul(dst, a, b[256], 21, 16, {1, 1, 0, 4, 4, 1});
  }
  if (call == "scale columns") Mul(dst, a, b, 21, 16, {1, 1, 1, 4, 4, 0});
  if (call == "sum columns") Add(dst, a, dst, 21, 16, {1, 1, 1, 0, 4, 0});
  if (call == "sum rows") WholeReduceSum(dst[1], a, 21, 16, 2, 1, 4);
  if (call == "sum blocks") BlockReduceSum(dst, a, 16, 21, 4, 1, 4);
  if (call == "spread blocks") Adds(dst, a, 3.0F, 13, 16, {2, 1, 4, 4});
  if (call == "fill columns") Duplicate(dst, 3.0F, 21, 16, 1, 4);
  if (call == "widen columns") {
    Cast(dst, a.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, 21, 16, {1, 1, 4, 2});
  }
}

__global__ __vector__ void call(const char* name, uint8_t* first, uint8_t* second, uint8_t* out,
                                char dtype, bool saturates) {
  TPipe pipe;
  SetCtrlSpr<48, 48>(!saturates);
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, 1, 3 * BYTES);
  LocalTensor<uint8_t> dst = queue.AllocTensor<uint8_t>();
  const LocalTensor<uint8_t> a = dst[BYTES];
  const LocalTensor<uint8_t> b = a[BYTES];
  DataCopy(dst, Global(out), BYTES);
  DataCopy(a, Global(first), BYTES);
  DataCopy(b, Global(second), BYTES);
  PipeBarrier<PIPE_ALL>();

  const auto floats = [](LocalTensor<uint8_t> bytes) { return bytes.ReinterpretCast<float>(); };
  const auto halves = [](LocalTensor<uint8_t> bytes) { return bytes.ReinterpretCast<half>(); };
  const auto integers = [](LocalTensor<uint8_t> bytes) { return bytes.ReinterpretCast<int32_t>(); };
  if (dtype == 'e') {
    Arithmetic(name, halves(dst), halves(a), halves(b));
    OnTwo(name, halves(dst), halves(a), b.ReinterpretCast<uint32_t>());
    if (std::string_view(name) == "through int8") {
      CastThroughInt8(halves(dst), halves(a), b.ReinterpretCast<int8_t>());
    }
  } else if (dtype == 'i') {
    Arithmetic(name, integers(dst), integers(a), integers(b));
    OnIntegers(name, integers(dst), integers(a));
    OnTwo(name, integers(dst), integers(a), b.ReinterpretCast<uint32_t>());
  } else if (std::string_view(name) == "padded load") {
    DataCopyPad(floats(dst), Global(reinterpret_cast<float*>(first)), {16, 84, 44, 1, 0},
                {true, 1, 1, 3.0F});
  } else {
    Arithmetic(name, floats(dst), floats(a), floats(b));
    OnFloats(name, floats(dst), floats(a), floats(b));
  }

  PipeBarrier<PIPE_ALL>();
  DataCopy(Global(out), dst, BYTES);
  queue.FreeTensor(dst);
  SetCtrlSpr<48, 48>(0);
}
