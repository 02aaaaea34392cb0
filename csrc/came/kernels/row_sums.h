// Sums each of many short rows that lie one after the other.
#pragma once

#include "simd/sums.h"

namespace basalt::BASALT_ISA {

// Covers a row of at least kOctet columns with whole octets, so that no load or store is partial.
// The last octet ends with the row, and may overlap the one before. kCount is the number of octets,
// so that loops over them unroll, or 0 for any number.
template <int kCount>
class RowOctets {
 public:
  static constexpr int kKnown = kCount;

  explicit RowOctets(int cols) : count_(int(ceil_div(cols, kOctet))), last_(cols - kOctet) {
    constexpr float kMasks[2 * kOctet] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    fresh_ = read<Octet>(kMasks + cols - (count_ - 1) * kOctet);
  }

  BASALT_INLINE int count() const { return kCount ? kCount : count_; }

  // Calls body(number, first column) for each octet.
  template <class Body>
  BASALT_INLINE void for_each(Body body) const {
    for (int n = 0; n < count() - 1; ++n) body(n, n * kOctet);
    body(count() - 1, last_);
  }

  // The sum of term(number, first column, whether it is the last), in which no column counts twice.
  // The last term is asked for first.
  template <class Term>
  BASALT_INLINE Octet sum(Term term) const {
    Octet result = term(count() - 1, last_, true) * fresh_;
    for (int n = 0; n < count() - 1; ++n) result = result + term(n, n * kOctet, false);
    return result;
  }

 private:
  int count_, last_;
  Octet fresh_;  // one in the lanes that only the last octet has, and zero in the others
};

// Calls body with the RowOctets for rows of `cols` columns. Up to kMostKnown octets, their number
// is a constant.
template <int kMostKnown, class Body>
BASALT_INLINE void with_row_octets(int cols, Body body) {
  if constexpr (kMostKnown > 0) {
    if (ceil_div(cols, kOctet) != kMostKnown) return with_row_octets<kMostKnown - 1>(cols, body);
  }
  body(RowOctets<kMostKnown>(cols));
}

// Writes the totals of octet(0) to octet(rows - 1).
template <class Row>
BASALT_INLINE void store_totals(float* totals, int64_t rows, Row octet) {
  int64_t row = 0;
  for (; row + kLanes <= rows; row += kLanes) {
    Octet octets[kLanes];
    for (int n = 0; n < kLanes; ++n) octets[n] = octet(row + n);
    store(totals + row, total_of_each(octets));
  }
  for (; row < rows; ++row) totals[row] = total<float>(octet(row));
}

// With fewer than kOctet columns, `values` must have room for whole groups of kLanes rows.
inline void sum_rows(const float* values, int64_t rows, int cols, float* sums) {
  if (cols >= kOctet) {
    return with_row_octets<4>(cols, [&](auto octets) BASALT_LAMBDA {
      store_totals(sums, rows, [&](int64_t row) BASALT_LAMBDA {
        return octets.sum([&](int, int col, bool)
                              BASALT_LAMBDA { return read<Octet>(values + row * cols + col); });
      });
    });
  }
  const auto sum = [&](int width) BASALT_LAMBDA {
    for_vectors({0, rows}, [&](int64_t row, auto lanes) BASALT_LAMBDA {
      Floats fields[kOctet];
      gather(values + row * width, width, fields);
      for (int col = 1; col < width; ++col) fields[0] = fields[0] + fields[col];
      store(sums + row, fields[0], lanes);
    });
  };
  // With a constant width, the loops unroll.
  if (cols == 1) return sum(1);
  if (cols == 2) return sum(2);
  if (cols == 3) return sum(3);
  if (cols == 4) return sum(4);
  if (cols > 4) sum(cols);
}

}  // namespace basalt::BASALT_ISA
