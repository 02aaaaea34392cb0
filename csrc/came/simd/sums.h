// The order of sums. Element n goes into lane n % 8 of an octet, one element after the other, and
// the eight lanes are added pairwise at the end. Wider vectors keep that order.
#pragma once

#include "simd/transpose.h"

namespace basalt::BASALT_ISA {

BASALT_INLINE Octet accumulate(Octet sum, Floats x) {
  for (int index = 0; index < kLanes / kOctet; ++index) sum = sum + octet(x, index);
  return sum;
}

template <class T>
BASALT_INLINE T add_pairwise(const T* x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

// The lanes added up in float or double.
template <class T>
BASALT_INLINE T total(Octet sum) {
  float lanes[kOctet];
  store(lanes, sum);
  T terms[kOctet];
  for (int lane = 0; lane < kOctet; ++lane) terms[lane] = lanes[lane];
  return add_pairwise(terms);
}

// Lane n of the result is total<float>(octets[n]).
BASALT_INLINE Floats total_of_each(const Octet* octets) {
  const float* p = reinterpret_cast<const float*>(octets);
  Floats fours[4], twos[2];
  for (int n = 0; n < 4; ++n) {
    fours[n] = load_quads(p + n * kOctet, 4 * kOctet) + load_quads(p + n * kOctet + 4, 4 * kOctet);
  }
  for (int n = 0; n < 2; ++n) {
    const Floats a = fours[2 * n], b = fours[2 * n + 1];
    twos[n] = shuffle<0, 1, 0, 1>(a, b) + shuffle<2, 3, 2, 3>(a, b);
  }
  return shuffle<0, 2, 0, 2>(twos[0], twos[1]) + shuffle<1, 3, 1, 3>(twos[0], twos[1]);
}

// Adds up term(0) to term(count - 1) in float64, in an order that vector adds can follow.
template <class Term>
BASALT_INLINE double sum_in_double(int64_t count, Term term) {
  double sums[kOctet] = {};
  int64_t at = 0;
  for (; at + kOctet <= count; at += kOctet) {
    for (int lane = 0; lane < kOctet; ++lane) sums[lane] += term(at + lane);
  }
  for (; at < count; ++at) sums[0] += term(at);
  return add_pairwise(sums);
}

inline double sum_in_double(const float* values, int64_t count) {
  return sum_in_double(count, [&](int64_t at) BASALT_LAMBDA { return double(values[at]); });
}

}  // namespace basalt::BASALT_ISA
