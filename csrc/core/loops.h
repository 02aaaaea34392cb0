// The inner loops that gain from wide vectors. A lane always holds a whole sum, added in index
// order with no fused multiply-add, so every instruction set gives the same bits. The exception is
// `estimate`.
#pragma once

#include <cstdint>

namespace basalt::core {

using Index = std::int64_t;

// Columns in one panel of a packed block of rows, which is laid out as [panel][row][kPanel].
constexpr Index kPanel = 8;

// A row's nearest centre, the lowest on ties, with the squared distances to it and to the next.
struct Nearest {
  std::int32_t center;
  double distance;
  double second;
};

struct Loops {
  Index lanes;

  // `centers` is laid out as [vector][column][lanes], with infinity past the last centre.
  void (*nearest)(const double* const* x, Index rows, Index columns, const double* centers,
                  Index vectors, Nearest* out);

  // The same search by |c|² - 2x·c, which is a squared distance less |x|². It takes a third of the
  // arithmetic but can cancel, and its bits vary between instruction sets. `centers` holds -2c,
  // with |c|² as one more column.
  void (*estimate)(const double* const* x, Index rows, Index columns, const double* centers,
                   Index vectors, Nearest* out);

  // sums[groups[i]] += x[i]. Without `groups`, every row is in group 0.
  void (*add_rows)(const double* x, Index rows, Index columns, const std::int32_t* groups,
                   double* sums);

  // sums[groups[i]] += (x[i] - means[groups[i]])².
  void (*add_deviations)(const double* x, Index rows, Index columns, const std::int32_t* groups,
                         const double* means, double* sums);

  // Adds aᵀb, for two panels, to the kPanel × kPanel tile at `out`.
  void (*add_product)(const double* a, const double* b, Index rows, double* out, Index stride);
};

namespace baseline {
extern const Loops kLoops;
}
namespace avx2 {
extern const Loops kLoops;
}

// The loops for the instruction set in use. On Arm, the baseline's vectors are NEON's.
const Loops& loops();

}  // namespace basalt::core
