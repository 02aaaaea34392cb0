// Vector calls that work element by element. A result is arbitrary wherever an operand is.
#include <functional>

#include "numbers.h"
#include "vector_call.h"

namespace emu {
namespace {

// The published cycles, for A2 and for the 950. A call without a figure has that of a similar one.
constexpr VectorKind WITH_TWO_TENSORS{{2, 24}, {1.2, 56}, VectorKind::ACCUMULATES};
constexpr VectorKind WITH_THREE_TENSORS{{2, 24}, {1.2, 56}};
constexpr VectorKind WITH_ONE_TENSOR{{1, 25}, {1.2, 56}};
constexpr VectorKind DIVISION{{4, 30}, {4, 64}};
constexpr VectorKind ROOT{{2, 39}, {2, 64}};
constexpr VectorKind CAST{{1, 32}, {1.3, 52}};
// These take about 135 and 25 instructions, and the 950 runs about 1.2 in a cycle.
constexpr VectorKind EXACT_DIVISION{{}, {135 / 1.2, 64}};
constexpr VectorKind EXACT_ROOT{{}, {25 / 1.2, 64}};

const VectorKind& KindOf(Op op, const VectorKind& otherwise) {
  return op == Op::DIV                     ? DIVISION
         : op == Op::EXACT_DIV             ? EXACT_DIVISION
         : op == Op::SQRT || op == Op::EXP ? ROOT
         : op == Op::EXACT_SQRT            ? EXACT_ROOT
                                           : otherwise;
}

// Calls use(f), where f(a, b) is the operation on floats. A unary one ignores b.
template <typename Use>
void OnFloats(Op op, Use use) {
  const bool flushes = !ThisCore().IsA2();
  switch (op) {
    case Op::ADD:
      return use(std::plus<float>());
    case Op::SUB:
      return use(std::minus<float>());
    case Op::MUL:
      return use(std::multiplies<float>());
    case Op::MAX:
      return use([](float a, float b) { return a > b || a != a ? a : b; });
    case Op::MIN:
      return use([](float a, float b) { return a < b || a != a ? a : b; });
    case Op::ABS:
      return use([](float a, float) { return std::fabs(a); });
    case Op::EXACT_DIV:
      return use([](float a, float b) { return ExactDiv(a, b); });
    case Op::EXACT_SQRT:
      return use([](float a, float) { return ExactSqrt(a); });
    case Op::DIV:
      return flushes ? use([](float a, float b) { return Flush(Rough(Flush(a) / Flush(b))); })
                     : use([](float a, float b) { return Rough(a / b); });
    case Op::SQRT:
      return use([flushes](float a, float) { return Rough(std::sqrt(flushes ? Flush(a) : a)); });
    case Op::EXP:
      return use([](float a, float) { return Flush(Rough(std::exp(a))); });
    default:
      throw std::logic_error("no such call for floats");
  }
}

// The same for 32-bit integers.
template <typename Use>
void OnIntegers(Op op, bool isSigned, Use use) {
  const bool saturates = ThisCore().IsA2() && ThisCore().saturates;
  const auto arithmetic = [&](auto function) {
    if (!saturates) {
      return use([function](uint32_t a, uint32_t b) { return function(a, b); });
    }
    use([function](int32_t a, int32_t b) {
      return std::clamp<int64_t>(function(int64_t{a}, int64_t{b}), INT32_MIN, INT32_MAX);
    });
  };
  switch (op) {
    case Op::ADD:
      return arithmetic(std::plus<>());
    case Op::SUB:
      return arithmetic(std::minus<>());
    case Op::MUL:
      return arithmetic(std::multiplies<>());
    case Op::MAX:
      return use([](int32_t a, int32_t b) { return std::max(a, b); });
    case Op::MIN:
      return use([](int32_t a, int32_t b) { return std::min(a, b); });
    case Op::SHIFT_LEFT:
      return use([](uint32_t a, uint32_t b) { return b < 32 ? a << b : 0; });
    case Op::SHIFT_RIGHT:
      return isSigned ? use([](int32_t a, int32_t b) { return a >> std::min(b, 31); })
                      : use([](uint32_t a, uint32_t b) { return b < 32 ? a >> b : 0; });
    default:
      throw std::logic_error("no such call for integers");
  }
}

// The same for 16-bit integers.
template <typename Use>
void OnShortIntegers(Op op, Use use) {
  if (op != Op::MUL) {
    throw std::logic_error("no such call for 16-bit integers");
  }
  if (ThisCore().IsA2() && ThisCore().saturates) {
    return use([](int16_t a, int16_t b) { return std::clamp(a * b, INT16_MIN, INT16_MAX); });
  }
  use([](int16_t a, int16_t b) { return a * b; });
}

// dst = function(a, b), where b is the second source if there is no `scalar`. A destination is
// either a source itself or apart from it, so the turns of each loop are independent.
template <typename T, typename Function>
void Compute(VectorCall& vector, int64_t count, const void* scalar, Function function) {
  const int64_t bytes = count * sizeof(T);
  vector.ForEachRepeat([=](Span dst, Span a, Span b) {
    if (scalar != nullptr) {
      const T value = Get<T>(scalar);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        Put(dst.data, i, static_cast<T>(function(Get<T>(a.data, i), value)));
      }
      if (dst.arbitrary != a.arbitrary) {
        std::memcpy(dst.arbitrary, a.arbitrary, bytes);
      }
      return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      Put(dst.data, i, static_cast<T>(function(Get<T>(a.data, i), Get<T>(b.data, i))));
    }
#pragma omp simd
    for (int64_t i = 0; i < bytes; ++i) {
      dst.arbitrary[i] = a.arbitrary[i] | b.arbitrary[i];
    }
  });
}

// A byte that is known to be 0 makes the result known, whatever the other operand has there.
void ComputeAnd(VectorCall& vector, int64_t bytes) {
  vector.ForEachRepeat([=](Span dst, Span a, Span b) {
#pragma omp simd
    for (int64_t i = 0; i < bytes; ++i) {
      const uint8_t x = a.data[i], y = b.data[i], xMark = a.arbitrary[i], yMark = b.arbitrary[i];
      dst.data[i] = x & y;
      dst.arbitrary[i] = (xMark & yMark) | (xMark & (y != 0)) | (yMark & (x != 0));
    }
  });
}

void Compute(VectorCall& vector, Op op, Type type, int64_t count, const void* scalar) {
  if (op == Op::AND) {
    return ComputeAnd(vector, count * SizeOf(type));
  }
  if (type == Type::FLOAT) {
    return OnFloats(op, [&](auto function) { Compute<float>(vector, count, scalar, function); });
  }
  if (type == Type::INT16) {
    return OnShortIntegers(
        op, [&](auto function) { Compute<uint16_t>(vector, count, scalar, function); });
  }
  if (type != Type::HALF) {
    return OnIntegers(op, type == Type::INT32,
                      [&](auto function) { Compute<uint32_t>(vector, count, scalar, function); });
  }
  // A float has enough bits that rounding a result to it first does not change the half.
  std::function<float(float, float)> wide;
  OnFloats(op, [&](auto function) { wide = function; });
  const bool saturates = ThisCore().saturates;
  Compute<uint16_t>(vector, count, scalar, [&](uint16_t a, uint16_t b) {
    const uint16_t bits = ToHalf(wide(FromHalf(a), FromHalf(b)));
    return saturates ? Saturate(bits, HALF_INFINITY) : bits;
  });
}

// The marks of one element, read or written at once.
template <typename T>
using Marks =
    std::conditional_t<sizeof(T) <= 2, std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>,
                       std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <typename D, typename T, typename Function>
void ComputeCast(VectorCall& vector, int64_t count, Function function) {
  vector.ForEachRepeat([=](Span dst, Span src, Span) {
    constexpr auto MARKED = static_cast<Marks<D>>(0x01010101);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      Put<D>(dst.data, i, function(Get<T>(src.data, i)));
      Put<Marks<D>>(dst.arbitrary, i, Get<Marks<T>>(src.arbitrary, i) != 0 ? MARKED : 0);
    }
  });
}

void CheckRounding(Call call, Type to, Type from, Rounding rounding) {
  if (SizeOf(from) < SizeOf(to)) {
    if (rounding != Rounding::NONE) {
      Raise(Fault::INVALID_CALL, call, "a cast from 16 bits or 8 must be CAST_NONE");
    }
  } else if (to != Type::HALF && rounding != Rounding::NEAREST) {
    Raise(Fault::INVALID_CALL, call, "this cast must be CAST_RINT");
  }
}

}  // namespace

void Binary(Call call, Op op, Type type, Extent extent, Operand dst, Operand a, Operand b) {
  const uint64_t size = SizeOf(type);
  VectorCall vector(call, KindOf(op, WITH_TWO_TENSORS), extent, size);
  if (vector.Begin(vector.FootprintOf(dst, size),
                   {vector.FootprintOf(a, size), vector.FootprintOf(b, size)})) {
    Compute(vector, op, type, extent.elements, nullptr);
  }
}

void WithScalar(Call call, Op op, Type type, Extent extent, Operand dst, Operand a, const void* b) {
  if (op == Op::SHIFT_LEFT || op == Op::SHIFT_RIGHT) {
    CheckRange(Fault::INVALID_CALL, call, "the shift", Get<int32_t>(b), 0, 32);
  }
  const uint64_t size = SizeOf(type);
  VectorCall vector(call, KindOf(op, WITH_ONE_TENSOR), extent, size);
  if (vector.Begin(vector.FootprintOf(dst, size), {vector.FootprintOf(a, size)})) {
    Compute(vector, op, type, extent.elements, b);
  }
}

void Unary(Call call, Op op, Type type, Extent extent, Operand dst, Operand a) {
  const uint32_t ignored = 0;
  WithScalar(call, op, type, extent, dst, a, &ignored);
}

void MultiplyAdd(Call call, int64_t count, Local dst, Local a, float b) {
  VectorCall vector(call, WITH_TWO_TENSORS, {count}, sizeof(float));
  const Footprint sum = vector.FootprintOf({dst}, sizeof(float));
  if (vector.Begin(sum, {vector.FootprintOf({a}, sizeof(float)), sum})) {
    Compute<float>(vector, count, nullptr,
                   [b](float x, float y) { return FusedMultiplyAdd(x, b, y); });
  }
}

void MultiplyAdd(Call call, int64_t count, Local dst, Local a, Local b) {
  VectorCall vector(call, WITH_THREE_TENSORS, {count}, sizeof(float));
  const auto of = [&](Local tensor) { return vector.FootprintOf({tensor}, sizeof(float)); };
  if (vector.Begin(of(dst), {of(a), of(b)})) {
    vector.ForEachRepeat([count](Span sum, Span x, Span y) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        Put(sum.data, i,
            FusedMultiplyAdd(Get<float>(x.data, i), Get<float>(y.data, i),
                             Get<float>(sum.data, i)));
        Put(sum.arbitrary, i,
            Get<uint32_t>(sum.arbitrary, i) | Get<uint32_t>(x.arbitrary, i) |
                Get<uint32_t>(y.arbitrary, i));
      }
    });
  }
}

void Convert(Call call, Extent extent, Operand dst, Type to, Operand src, Type from,
             Rounding rounding) {
  CheckRounding(call, to, from, rounding);
  VectorCall vector(call, CAST, extent, std::max(SizeOf(to), SizeOf(from)));
  if (!vector.Begin(vector.FootprintOf(dst, SizeOf(to)), {vector.FootprintOf(src, SizeOf(from))})) {
    return;
  }
  const int64_t count = extent.elements;
  const bool saturates = ThisCore().saturates;
  if (from == Type::INT64) {
    ComputeCast<float, int64_t>(vector, count, [](int64_t x) { return static_cast<float>(x); });
  } else if (from == Type::INT32) {
    ComputeCast<float, int32_t>(vector, count, [](int32_t x) { return static_cast<float>(x); });
  } else if (from == Type::INT8) {
    ComputeCast<uint16_t, int8_t>(vector, count, [](int8_t x) { return ToHalf(x); });
  } else if (to == Type::INT8) {
    ComputeCast<int8_t, uint16_t>(vector, count, [](uint16_t x) { return ToInt8(FromHalf(x)); });
  } else if (from == Type::HALF) {
    ComputeCast<float, uint16_t>(vector, count, [](uint16_t x) { return FromHalf(x); });
  } else if (from == Type::BFLOAT16) {
    ComputeCast<float, uint16_t>(vector, count, [](uint16_t x) { return FromBfloat16(x); });
  } else if (to == Type::HALF) {
    const bool isNearest = rounding <= Rounding::NEAREST;
    ComputeCast<uint16_t, float>(vector, count, [=](float x) {
      const uint16_t bits = isNearest ? ToHalf(x) : TruncateToHalf(x, rounding == Rounding::TO_ODD);
      return saturates ? Saturate(bits, HALF_INFINITY) : bits;
    });
  } else {
    ComputeCast<uint16_t, float>(vector, count, [saturates](float x) {
      return saturates ? Saturate(ToBfloat16(x), BFLOAT16_INFINITY) : ToBfloat16(x);
    });
  }
}

}  // namespace emu
