// The last stage: the sum of each pair's K largest gaps, from its record and its candidates.
#include "topk/cpu/keys.h"
#include "topk/cpu/sums.h"

namespace dimkrum::topk {
namespace {

template <class Work>
double select_pair(const Job& job, int64_t index) {
  using L = KeyLanes<Work>;
  Record<Work>& record = job.record<Work>(index);
  const Verdict verdict = Verdict::of(record, job);
  if (verdict.place == Verdict::kNonFinite) return INFINITY;
  if (verdict.place == Verdict::kFailed) return Output::kFailed;

  const KeyOf<Work>* keys = job.keys<Work>(index);
  const int64_t count = verdict.place == Verdict::kAtHigh ? 0 : record.between;
  const KeyOf<Work> largest = largest_key<Work>(keys, count);
  KeyOf<Work> kth = record.low;
  if (verdict.place == Verdict::kBetween) kth = kth_largest<Work>(keys, count, verdict.missing, kth, largest);
  int64_t larger = 0;
  simd::Vec<Work> squares{};
  constexpr int64_t kChunk = kMaxSummedVectors * L::kLanes;
  for (int64_t at = 0; at < count; at += kChunk) {
    SumAbove<Work> sum(kth, largest, record.sum);
    const auto visit_chunk = [&](auto visit) { L::for_each(keys + at, min_of(kChunk, count - at), visit); };
    visit_chunk([&](auto vector) {
      sum.add(vector);
      const auto gaps = simd::Vec<Work>(vector & (vector > kth));
      squares += gaps * gaps;
    });
    larger += sum.finish(visit_chunk);
  }
  for (int lane = 0; lane < L::kLanes; ++lane) record.sampled_squares += double(squares[lane]) / job.stride;
  return finish(record, job, verdict, kth, larger, record.sum);
}

}  // namespace

void select(const Job& job, const Output& output, const Context& context) {
#pragma omp parallel for schedule(guided) num_threads(threads_for(job.num_pairs * job.capacity * kSelectCost, context))
  for (int64_t pair = 0; pair < job.num_pairs; ++pair)
    dispatch_work(job, [&](auto work) { output.write<decltype(work)>(job, pair, select_pair<decltype(work)>(job, pair)); });
}

std::string why_unusable() { return {}; }
bool runs_on_host() { return true; }

}  // namespace dimkrum::topk
