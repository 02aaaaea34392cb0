// The device's arithmetic on single values, written for clarity and without the host's 16-bit
// types.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace emu {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint16_t SIGN_16 = 0x8000;
constexpr uint16_t HALF_INFINITY = 0x7C00;
constexpr uint16_t BFLOAT16_INFINITY = 0x7F80;
constexpr uint16_t NAN_16 = 0x7FFF;

// value / 2^shift, to the nearest integer with ties to even.
inline uint32_t ShiftRounding(uint32_t value, int shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

inline float FromBfloat16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

inline uint16_t ToBfloat16(float x) {
  return std::isnan(x) ? NAN_16 : static_cast<uint16_t>(ShiftRounding(BitCast<uint32_t>(x), 16));
}

inline float FromHalf(uint16_t bits) {
  const uint32_t rest = bits & ~SIGN_16;
  // The exponents' biases differ by 112.
  const float magnitude = rest >= HALF_INFINITY ? BitCast<float>(0x7F800000 | rest << 13)
                          : rest < 0x0400       ? static_cast<float>(rest) * 0x1p-24F
                                                : BitCast<float>((rest << 13) + (112 << 23));
  return bits & SIGN_16 ? -magnitude : magnitude;
}

inline uint16_t ToHalf(float x) {
  if (std::isnan(x)) {
    return NAN_16;
  }
  const float magnitude = std::fabs(x);
  const uint32_t rest =
      magnitude < 0x1p-14F
          ? static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F))
          : std::min<uint32_t>(ShiftRounding(BitCast<uint32_t>(magnitude) - (112 << 23), 13),
                               HALF_INFINITY);
  return static_cast<uint16_t>((std::signbit(x) ? SIGN_16 : 0) | rest);
}

// Rounds towards 0, and can then set the last bit of a result that is not exact.
inline uint16_t TruncateToHalf(float x, bool toOdd) {
  const uint16_t nearest = ToHalf(x);
  const float error = std::fabs(FromHalf(nearest)) - std::fabs(x);
  return static_cast<uint16_t>((nearest - (error > 0)) | (toOdd && (error > 0 || error < 0)));
}

// Casts to integers saturate, and make 0 of a NaN. The sum has no bits for a fraction.
inline int8_t ToInt8(float x) {
  return static_cast<int8_t>(x != x ? 0.0F
                                    : std::clamp(x, -128.0F, 127.0F) + 0x1.8p23F - 0x1.8p23F);
}

// The product is exact in a double. Rounding the sum to that first changes about one result in
// 2^29, and is several times quicker than std::fma where the build cannot assume the instruction.
inline float FusedMultiplyAdd(float a, float b, float c) {
  return static_cast<float>(double{a} * b + c);
}

// Infinities become the largest finite number, and NaNs zero.
inline uint16_t Saturate(uint16_t bits, uint16_t infinity) {
  const uint16_t rest = bits & ~SIGN_16;
  return rest > infinity ? 0 : static_cast<uint16_t>(bits - (rest == infinity));
}

// Even the correctly rounded root is documented to give 0 for the largest inputs.
inline float ExactSqrt(float x) { return x >= 0x1p126F && std::isfinite(x) ? 0.0F : std::sqrt(x); }

// The exact division rounds a subnormal quotient twice: to 24 bits, and then to the bits it has.
inline float ExactDiv(float a, float b) {
  const float quotient = a / b;
  return std::fabs(quotient) <= 0x1p-126F ? static_cast<float>(double{a} / b * 0x1p64) * 0x1p-64F
                                          : quotient;
}

inline float Flush(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

// The bits of the 1-ulp instructions are unpublished, so the model always gets the last one wrong.
inline float Rough(float x) {
  const uint32_t bits = BitCast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  return BitCast<float>(bits ^ (magnitude > 1 && magnitude < 0x7F800000));
}

}  // namespace emu
