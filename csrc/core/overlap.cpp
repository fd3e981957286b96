#include "core/overlap.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <vector>

#include "core/arithmetic.h"

namespace fused_norm {
namespace {

// Decides whether some choice of 0 <= count <= limit for each term makes the sum of
// step * count fall in a range.
class BoundedSum {
 public:
  void add(int64_t step, int64_t limit) {
    if (step > 0 && limit > 0) limits_[step] += limit;
  }

  bool reaches(int64_t low, int64_t high) {
    terms_.clear();
    for (const auto& [step, limit] : limits_) {
      const Term below = terms_.empty() ? Term{} : terms_.back();
      terms_.push_back({step, limit, below.reach + step * limit, std::gcd(below.divisor, step)});
    }
    return search(terms_.size(), low, high);
  }

 private:
  struct Term {
    int64_t step = 0;
    int64_t limit = 0;
    int64_t reach = 0;    // the largest sum of this term and those with smaller steps
    int64_t divisor = 0;  // divides every such sum
  };

  // Largest step first: in a layout made by slicing, it leaves one or two counts to try.
  bool search(size_t terms, int64_t low, int64_t high) {
    if (high < 0) return false;
    if (low <= 0) return true;
    if (terms == 0) return false;
    const Term& term = terms_[terms - 1];
    if (high / term.divisor * term.divisor < low) return false;
    const int64_t rest = term.reach - term.step * term.limit;
    const int64_t last = std::min(term.limit, high / term.step);
    for (int64_t n = ceil_div(std::max<int64_t>(low - rest, 0), term.step); n <= last; ++n) {
      if (--budget_ < 0 || search(terms - 1, low - n * term.step, high - n * term.step)) {
        return true;
      }
    }
    return false;
  }

  std::map<int64_t, int64_t> limits_;
  std::vector<Term> terms_;
  int64_t budget_ = int64_t{1} << 22;
};

// Whether each dimension steps over everything that the later ones reach.
bool nests_in_order(const View& view) {
  int64_t reach = 0;
  for (size_t dim = view.sizes.size(); dim-- > 0;) {
    if (view.sizes[dim] > 1 && view.strides[dim] <= reach) return false;
    reach += (view.sizes[dim] - 1) * view.strides[dim];
  }
  return true;
}

}  // namespace

bool overlaps_itself(const View& view) {
  if (nests_in_order(view)) return false;
  // Two indices collide if their difference, positive in the first dimension where they differ,
  // has an offset of zero.
  for (size_t first = 0; first < view.sizes.size(); ++first) {
    if (view.sizes[first] == 1) continue;
    BoundedSum sum;
    sum.add(view.strides[first], view.sizes[first] - 2);
    int64_t target = -view.strides[first];
    for (size_t dim = first + 1; dim < view.sizes.size(); ++dim) {
      sum.add(view.strides[dim], 2 * (view.sizes[dim] - 1));
      target += view.strides[dim] * (view.sizes[dim] - 1);
    }
    if (sum.reaches(target, target)) return true;
  }
  return false;
}

bool overlap(const View& a, const View& b) {
  const std::less<> before;
  if (!before(a.data, b.data + b.extent()) || !before(b.data, a.data + a.extent())) return false;
  // Counting a's indices up from its first element and b's down from its last, the two meet when
  // the steps add up to the distance between those elements, give or take an element.
  BoundedSum sum;
  for (const View* view : {&a, &b}) {
    for (size_t dim = 0; dim < view->sizes.size(); ++dim) {
      sum.add(view->strides[dim] * size_of(view->dtype), view->sizes[dim] - 1);
    }
  }
  const int64_t distance = (b.data - a.data) + b.extent() - size_of(b.dtype);
  return sum.reaches(distance - size_of(a.dtype) + 1, distance + size_of(b.dtype) - 1);
}

bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || size_of(a.dtype) != size_of(b.dtype)) return false;
  for (size_t back = 0; back < std::max(a.sizes.size(), b.sizes.size()); ++back) {
    if (a.step_from_back(back) != b.step_from_back(back)) return false;
  }
  return true;
}

}  // namespace fused_norm
