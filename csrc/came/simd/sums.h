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

// Lane n of the result is the sum of record n of `width` floats, at most kMostWidth of them.
template <int kMostWidth>
BASALT_INLINE Floats sum_records(const float* records, int width) {
  Floats x[kMostWidth];
  gather(records, width, x);
  for (int field = width; field < kOctet; ++field) x[field] = splat(-0.0f);  // adds nothing
  for (int field = kOctet; field < width; ++field) x[field % kOctet] = x[field % kOctet] + x[field];
  return add_pairwise(x);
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
