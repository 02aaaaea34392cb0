// Decision trees, checked once and laid out for prediction.
#pragma once

#include "kernels.h"

namespace basalt::core {

// Tree t owns the nodes [offsets[t], offsets[t + 1]). Children count from the start of their tree,
// and a negative feature marks a leaf.
struct TreeArrays {
  Span<std::int32_t> feature;
  Span<double> threshold;
  Span<std::int32_t> left;
  Span<std::int32_t> right;
  Span<double> value;
  Span<Index> offsets;
};

class Forest {
 public:
  // Throws unless each node is reached from its tree's root by exactly one path.
  explicit Forest(const TreeArrays& arrays);

  // The columns that the splits need.
  Index columns() const { return columns_; }

  // The nodes' values, in this class's own order.
  const std::vector<double>& values() const { return values_; }

  // Returns start[i] + Σ scale · leaf, added in tree order.
  std::vector<double> predict(Table<double> x, Span<double> start, double scale, int threads) const;

  // Counts votes as [row][class]. `node_classes` gives each node's class in the order of values();
  // one that is out of range abstains.
  std::vector<double> vote(Table<double> x, Span<std::int32_t> node_classes, Index classes,
                           int threads) const;

 private:
  // Siblings are neighbours, so a step is `left + (x > threshold)` with no branch. A leaf is its
  // own left child under an infinite threshold, so a row that has arrived stays put.
  struct Node {
    double threshold;
    std::uint32_t feature;
    std::uint32_t left;
  };
  struct Tree {
    std::uint32_t root;
    Index depth;
  };

  void add_tree(const TreeArrays& arrays, Index begin, Index end);

  template <class Visit>
  void for_each_leaf(Table<double> x, int threads, const Visit& visit) const;

  std::vector<Node> nodes_;
  std::vector<double> values_;
  std::vector<Tree> trees_;
  Index columns_ = 0;
};

}  // namespace basalt::core
