// Cuts a block into spans of columns, and runs them on threads. The cut never depends on the number of
// threads, so sums that are added up span by span do not either.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "columns/columns.h"
#include "common/simd.h"

namespace dimkrum::columns {

using simd::kLineBytes;

// Hands out pieces of one thread's scratch memory. Without memory, it only counts the bytes.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += ceil_div<int64_t>(count * sizeof(T), kLineBytes) * kLineBytes;
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }
  int64_t used() const { return used_; }

 private:
  char* memory_;
  int64_t used_ = 0;
};

// Calls run(buffers, task) for each task, where buffers = allocate(arena) are the thread's own, and returns
// whether every call returned true. Half of the scratch is for the threads' buffers.
template <class Allocate, class Run>
bool run_tasks(Limits limits, int64_t num_tasks, Allocate allocate, Run run) {
  Arena counter;
  allocate(counter);
  const int64_t bytes = counter.used();
  const int threads = std::clamp<int64_t>(limits.scratch_bytes / 2 / bytes, 1, min_of(limits.num_threads, num_tasks));
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };
  // Allocated here, since an exception cannot leave a parallel region.
  const std::unique_ptr<Line[]> memory(new Line[threads * bytes / kLineBytes]);
  std::atomic<int> next_thread{0};
  bool all = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : all)
  {
    Arena arena(reinterpret_cast<char*>(memory.get()) + next_thread++ * bytes);
    auto buffers = allocate(arena);
    // Long runs of neighbouring tasks keep two threads from faulting in the same huge page.
#pragma omp for schedule(guided) nowait
    for (int64_t task = 0; task < num_tasks; ++task) all = run(buffers, task) && all;
  }
  return all;
}

class Spans {
 public:
  static constexpr int64_t kMost = 256;

  // `column_cost` is about the number of values that could be read in the time that a column takes.
  Spans(const Block& block, int64_t column_cost, int64_t most = kMost) : start_(block.start), stop_(block.stop) {
    constexpr int64_t kLeastCost = 1 << 17;  // some 20 microseconds, which repays waking a thread
    constexpr int64_t kGrain = 512;
    const int64_t least = max_of(ceil_div(kLeastCost, column_cost), ceil_div(stop_ - start_, max_of<int64_t>(most, 1)));
    width_ = ceil_div(least, kGrain) * kGrain;
  }

  int64_t count() const { return ceil_div(stop_ - start_, width_); }
  int64_t first(int64_t span) const { return start_ + span * width_; }
  int64_t last(int64_t span) const { return min_of(first(span + 1), stop_); }

 private:
  int64_t start_, stop_, width_;
};

// Calls run(buffers, first column, last column) for each span.
template <class Allocate, class Run>
bool map_spans(const Block& block, Limits limits, int64_t column_cost, Allocate allocate, Run run) {
  const Spans spans(block, column_cost);
  return run_tasks(limits, spans.count(), allocate,
                   [&](auto& buffers, int64_t span) { return run(buffers, spans.first(span), spans.last(span)); });
}

// The same for a run(buffers, first, last, sums) that adds to kEach sums per client. Writes their totals.
template <int kEach = 1, class Allocate, class Run>
void reduce_spans(const Block& block, Limits limits, int64_t column_cost, double* totals, Allocate allocate, Run run) {
  const int64_t n = kEach * block.num_clients;
  const Spans spans(block, column_cost, min_of(Spans::kMost, limits.scratch_bytes / 2 / (n * 8)));
  std::vector<double> sums(spans.count() * n);
  run_tasks(limits, spans.count(), allocate, [&](auto& buffers, int64_t span) {
    run(buffers, spans.first(span), spans.last(span), &sums[span * n]);
    return true;
  });
  std::fill_n(totals, n, 0.0);
  for (int64_t span = 0; span < spans.count(); ++span)
    for (int64_t place = 0; place < n; ++place) totals[place] += sums[span * n + place];
}

}  // namespace dimkrum::columns
