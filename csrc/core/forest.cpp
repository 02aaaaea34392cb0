#include "forest.h"

#include <cmath>
#include <limits>

#include "parallel.h"

namespace basalt::core {
namespace {

// Rows that descend a tree together. One step is a chain of two loads and a comparison, and this
// many chains keep the processor busy meanwhile.
constexpr Index kInterleaved = 8;

// Steps between looks at whether all rows have arrived, which spares them the full depth of a
// lopsided tree.
constexpr Index kStride = 4;

// Each tree serves a block of rows of about this size before the next tree evicts it.
constexpr Index kBlockBytes = 128 << 10;

}  // namespace

Forest::Forest(const TreeArrays& arrays) {
  const Index size = arrays.feature.size;
  require(arrays.threshold.size == size && arrays.left.size == size && arrays.right.size == size &&
              arrays.value.size == size,
          "the node arrays must have one length");
  require(size <= std::numeric_limits<std::int32_t>::max(), "too many nodes");
  require(arrays.offsets.size >= 2, "offsets needs at least two entries");
  nodes_.reserve(size);
  values_.reserve(size);
  Index begin = 0;
  for (Index t = 1; t < arrays.offsets.size; ++t) {
    const Index end = arrays.offsets[t];
    require(begin < end && end <= size, "offsets must rise, and stay within the nodes");
    add_tree(arrays, begin, end);
    begin = end;
  }
  require(arrays.offsets[0] == 0 && begin == size, "offsets must cover all nodes");
}

void Forest::add_tree(const TreeArrays& arrays, Index begin, Index end) {
  const auto reject = [&](Index node, const std::string& problem) {
    throw std::invalid_argument("node " + std::to_string(node) + " of tree " +
                                std::to_string(trees_.size()) + " " + problem);
  };
  const Index size = end - begin;
  std::vector<bool> reached(size);
  std::vector<std::int32_t> queue = {0};
  reached[0] = true;
  Index depth = 0;
  // Breadth first: a node's place in the queue is its place in the new tree.
  for (std::size_t place = 0, level_end = 1; place < queue.size(); ++place) {
    if (place == level_end) {
      ++depth;
      level_end = queue.size();
    }
    const Index node = queue[place];
    const std::int32_t feature = arrays.feature[begin + node];
    values_.push_back(arrays.value[begin + node]);
    if (feature < 0) {
      if (!std::isfinite(values_.back())) reject(node, "needs a finite value");
      nodes_.push_back(
          {std::numeric_limits<double>::infinity(), 0, static_cast<std::uint32_t>(begin + place)});
      continue;
    }
    nodes_.push_back({arrays.threshold[begin + node], static_cast<std::uint32_t>(feature),
                      static_cast<std::uint32_t>(begin + queue.size())});
    if (!std::isfinite(nodes_.back().threshold)) reject(node, "needs a finite threshold");
    columns_ = std::max(columns_, Index{feature} + 1);
    for (const std::int32_t child : {arrays.left[begin + node], arrays.right[begin + node]}) {
      if (child < 0 || child >= size) {
        reject(node,
               "needs children in [0, " + std::to_string(size) + "), got " + std::to_string(child));
      }
      if (reached[child]) reject(child, "is reached twice, through a cycle or a shared child");
      reached[child] = true;
      queue.push_back(child);
    }
  }
  const auto stray = std::find(reached.begin(), reached.end(), false);
  if (stray != reached.end()) reject(stray - reached.begin(), "cannot be reached from the root");
  trees_.push_back({static_cast<std::uint32_t>(begin), depth});
}

// Calls visit(row, leaf) for each row and tree. One thread sees all of a row's trees, in order.
template <class Visit>
void Forest::for_each_leaf(Table<double> x, int threads, const Visit& visit) const {
  require(x.columns >= columns_, "X has fewer columns than the trees split on");
  const Node* nodes = nodes_.data();
  const Index block =
      std::max<Index>(kBlockBytes / (8 * x.columns) / kInterleaved, 8) * kInterleaved;

  const auto descend = [&](const Tree& tree, Index first, Index end) {
    const double* row[kInterleaved];
    std::uint32_t at[kInterleaved];
    for (Index r = 0; r < kInterleaved; ++r) {
      row[r] = x.row(std::min(first + r, end - 1));
      at[r] = tree.root;
    }
    for (Index level = 1; level <= tree.depth; ++level) {
      for (Index r = 0; r < kInterleaved; ++r) {
        const Node& node = nodes[at[r]];
        at[r] = node.left + (row[r][node.feature] > node.threshold);
      }
      if (level % kStride == 0) {
        std::uint32_t moving = 0;
        for (Index r = 0; r < kInterleaved; ++r) moving |= nodes[at[r]].left ^ at[r];
        if (!moving) break;
      }
    }
    for (Index r = 0; r < kInterleaved; ++r) {
      if (first + r < end) visit(first + r, at[r]);
    }
  };

  const Index groups = (x.rows + kInterleaved - 1) / kInterleaved;
  const Index cost = kInterleaved * 16 * static_cast<Index>(trees_.size());
  parallel_ranges(groups, cost, threads, [&](Index first_group, Index end_group) {
    const Index end = std::min(end_group * kInterleaved, x.rows);
    for (Index begin = first_group * kInterleaved; begin < end; begin += block) {
      const Index stop = std::min(begin + block, end);
      for (const Tree& tree : trees_) {
        for (Index first = begin; first < stop; first += kInterleaved) descend(tree, first, stop);
      }
    }
  });
}

std::vector<double> Forest::predict(Table<double> x, Span<double> start, double scale,
                                    int threads) const {
  require(start.size == x.rows, "base needs one entry per row of X");
  std::vector<double> sums(start.data, start.data + start.size);
  for_each_leaf(x, threads,
                [out = sums.data(), values = values_.data(), scale](Index row, Index leaf) {
                  out[row] += scale * values[leaf];
                });
  return sums;
}

std::vector<double> Forest::vote(Table<double> x, Span<std::int32_t> node_classes, Index classes,
                                 int threads) const {
  require(node_classes.size == static_cast<Index>(nodes_.size()),
          "node_classes needs one entry per node");
  require(classes >= 1 && classes <= std::numeric_limits<Index>::max() / x.rows,
          "the number of classes is out of range");
  std::vector<double> votes(x.rows * classes);
  for_each_leaf(x, threads, [out = votes.data(), node_classes, classes](Index row, Index leaf) {
    const Index node_class = node_classes[leaf];
    if (node_class >= 0 && node_class < classes) out[row * classes + node_class] += 1;
  });
  return votes;
}

}  // namespace basalt::core
