// Each part says, for each row of the scores, where that row's query or its head's keys lie. The kernel runs one nest
// of loops for all parts. So each takes the furthest view whose loops fit with those that were taken before.
#include "passes/attention/placement.h"

#include <algorithm>
#include <set>

namespace backflow::attention {
namespace {

using kernels::Attention;
using Part = Attention::Part;
using enum Attention::Part;

bool is_by_keys(int part) { return part == kK || part == kV || part == kDk || part == kDv; }

class Placer {
 public:
  Placer(const Types& types, const Readers& readers, const Pattern& pattern)
      : types_(&types), readers_(&readers), pattern_(&pattern), cuts_{1, pattern.rows} {
    rows_[kScores] = Layout({pattern.rows, pattern.keys});
  }

  bool read_inputs(const std::optional<Shape>& terms) {
    if (terms) {
      const Shape& masked = pattern_->masked;
      const std::optional<Layout> all = Layout::dense(*terms).broadcast(*terms, masked);
      const auto axes = all ? all->by_axis({pattern_->rows, pattern_->keys}) : std::nullopt;
      if (!axes || !take_rows(kMask, axes->front())) return false;
      terms_ = terms->size();
      placed_.form.mask.columns = terms->rank() > 0 ? (*terms)[terms->rank() - 1] : 1;
    }
    return read(kQ, pattern_->q) && read(kK, pattern_->k) && read(kV, pattern_->v);
  }

  bool read(Part part, Port port) {
    const auto fits = [&](const View& view) {
      return (view.scale == 1 || part == kQ || part == kK) && take(part, port, view);
    };
    return std::ranges::any_of(as_matrices(*types_, port, sources_of(*types_, port.value())), fits);
  }

  bool write(Part part, Port port, bool may_sum = false) {
    return !port || placed_.tensors[part] || std::ranges::any_of(destinations(port), [&](const View& view) {
      return view.pieces == 1 && (may_sum || !view.is_summed) && take(part, port, view);
    });
  }

  // Lets the gradients that together fill one tensor share it, as those of a joined q, k and v do.
  void write_joined(bool may_sum) {
    const std::pair<Part, Port> results[]{{kDq, pattern_->dq}, {kDk, pattern_->dk}, {kDv, pattern_->dv}};
    for (const View& whole : destinations(pattern_->dk)) {
      if (whole.pieces == 1) continue;
      Placer trial = *this;
      size_t taken = 0;
      for (const auto& [part, port] : results) {
        for (const View& view : destinations(port)) {
          const bool fits = view.base == whole.base && (!view.is_summed || (may_sum && part != kDq));
          taken += fits && trial.take(part, port, view) ? 1 : 0;
        }
      }
      if (taken != whole.pieces) continue;
      *this = std::move(trial);
      return;
    }
  }

  std::optional<Placement> finish() {
    Attention& form = placed_.form;
    form.keys = pattern_->keys;
    form.width = matrices_shape(*types_, pattern_->q)[2];
    form.value_width = matrices_shape(*types_, pattern_->v)[2];
    form.guarded = pattern_->guarded;
    if (!set_axes()) return {};
    if (terms_ > 0) set_mask();
    // The kernel holds k as it is, and q times the whole scale of the scores.
    double& k_scale = form.matrices[kK].scale;
    form.matrices[kDq].scale *= pattern_->dq_scale * k_scale;
    form.matrices[kDk].scale *= pattern_->dk_scale / (pattern_->scale * k_scale);
    form.matrices[kQ].scale *= pattern_->scale * k_scale;
    k_scale = 1;
    return placed_;
  }

 private:
  std::vector<View> destinations(Port port) const {
    if (!port) return {};
    return as_matrices(*types_, port, destinations_of(*types_, *readers_, port.value()));
  }

  bool take_rows(Part part, const Layout& rows) {
    std::set<int64_t> cuts = cuts_;
    int64_t inside = pattern_->rows;
    for (const Layout::Loop& loop : rows.loops()) cuts.insert(inside /= loop.count);
    // A head's queries stay together.
    if (cuts.size() > 1 && *std::next(cuts.begin()) % pattern_->queries != 0) return false;
    if (std::ranges::adjacent_find(cuts, [](int64_t a, int64_t b) { return b % a != 0; }) != cuts.end()) return false;
    cuts_ = std::move(cuts);
    rows_[part] = rows;
    return true;
  }

  bool take(Part part, Port port, const View& view) {
    const Shape shape = matrices_shape(*types_, port);
    const auto axes = view.layout.by_axis(shape);
    if (!axes) return false;
    const Layout &lines = (*axes)[1], &columns = (*axes)[2];
    if (columns.loops().size() > 1 || (is_by_keys(part) && lines.loops().size() > 1)) return false;
    const Attention::Matrix matrix{lines.stride_after(1), shape[2] == 1 ? 1 : columns.stride_after(1), view.scale};
    const bool has_lines = (is_by_keys(part) ? pattern_->keys : pattern_->queries) > 1;
    if (matrix.column == 0 || (has_lines && matrix.row == 0)) return false;
    if (matrix.column != 1 && !(has_lines && matrix.row == 1)) return false;
    Layout rows = (*axes)[0];
    rows.nest(is_by_keys(part) ? Layout({pattern_->rows / shape[0], 0}) : lines);
    if (!take_rows(part, rows)) return false;
    placed_.form.matrices[part] = matrix;
    placed_.form.origin[part] = view.layout.offset;
    placed_.tensors[part] = view.base;
    return true;
  }

  // Fails if a gradient is summed over heads that do not share both their keys and their values.
  bool set_axes() {
    Attention& form = placed_.form;
    form.queries = 1;
    std::vector<Attention::Axis> others;
    for (auto cut = cuts_.begin(); std::next(cut) != cuts_.end(); ++cut) {
      Attention::Axis axis{*std::next(cut) / *cut};
      bool is_shared = true, is_summed = false;
      for (int part = 0; part < kParts; ++part) {
        axis.strides[part] = rows_[part].stride_after(*cut);
        is_shared &= !is_by_keys(part) || axis.strides[part] == 0;
        is_summed |= (part == kDk || part == kDv) && placed_.tensors[part] && axis.strides[part] == 0;
      }
      if (!is_shared) {
        if (is_summed) return false;
        others.push_back(axis);
      } else if (*cut == 1) {
        form.queries = axis.count;
        for (const Part part : {kQ, kY, kDq, kScores, kMask}) form.matrices[part].row = axis.strides[part];
      } else {
        form.group *= axis.count;
        form.axes.push_back(axis);
      }
    }
    // Padding leaves some rows of a batch less work than others, so each thread is to have a part of every row.
    std::vector<Attention::Axis> outer;
    for (const Attention::Axis& axis : others) (axis.strides[kMask] != 0 ? form.axes : outer).push_back(axis);
    form.axes.insert(form.axes.end(), outer.begin(), outer.end());
    return true;
  }

  // The mask's strides have been those of its terms, and become those of its packed form.
  void set_mask() {
    Attention& form = placed_.form;
    kernels::AttentionMask& mask = form.mask;
    mask.rows = form.matrices[kMask].row == 0 ? 1 : form.queries;
    mask.planes = terms_ / (mask.rows * mask.columns);
    mask.queries = form.queries;
    mask.keys = form.keys;
    mask.guarded = form.guarded;
    mask.hides = std::ranges::any_of(pattern_->steps, &ScoreStep::hides);
    for (Attention::Axis& axis : form.axes)
      axis.strides[kMask] = axis.strides[kMask] / (mask.rows * mask.columns) * mask.plane_size();
  }

  const Types* types_;
  const Readers* readers_;
  const Pattern* pattern_;
  std::set<int64_t> cuts_;  // how many rows of the scores lie inside each loop: each divides the next
  std::array<Layout, kParts> rows_;
  int64_t terms_ = 0;
  Placement placed_;
};

}  // namespace

std::optional<Placement> place_forward(const Types& types, const Readers& readers, const Pattern& pattern,
                                       const std::optional<Shape>& terms) {
  Placer placer(types, readers, pattern);
  return placer.read_inputs(terms) && placer.write(kY, pattern.y) ? placer.finish() : std::nullopt;
}

std::optional<Placement> place_gradient(const Types& types, const Readers& readers, const Pattern& pattern,
                                        const std::optional<Shape>& terms) {
  for (const bool may_sum : {true, false}) {
    Placer placer(types, readers, pattern);
    if (!placer.read_inputs(terms) || !placer.read(kY, pattern.dy)) break;
    placer.write_joined(may_sum);
    if (!placer.write(kDq, pattern.dq) || !placer.write(kDk, pattern.dk, may_sum) ||
        !placer.write(kDv, pattern.dv, may_sum))
      continue;
    if (std::optional<Placement> placed = placer.finish()) {
      placed->tensors[kScores] = pattern.score_gradient;
      return placed;
    }
  }
  return {};
}

}  // namespace backflow::attention
