#include "plot/curves.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/text.h"

namespace backflow {
namespace {

std::string xml_text(const std::string& name) {
  std::string text;
  for (const char c : visible(name))
    text += c == '<' || c == '>' || c == '&' ? fmt::format("&#{};", int{c}) : std::string(1, c);
  return text;
}

// A range that ends at round numbers, and its place on the page.
struct Axis {
  Axis(double least, double most, double smallest_tick, double from, double to) : start(from), end(to) {
    if (!(most - least > 1e-4 * std::abs(most))) {
      const double margin = most == 0 ? 1 : 1e-3 * std::abs(most);
      least -= margin;
      most += margin;
    }
    const double rough = (most - least) / 6;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick = std::max(smallest_tick, power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1));
    first = std::floor(least / tick);
    count = static_cast<int>(std::clamp(std::ceil(most / tick) - first, 1.0, 20.0));
  }

  double tick_value(int index) const { return (first + index) * tick + 0.0; }
  double place(double value) const { return start + (end - start) * (value / tick - first) / count; }

  double start, end, tick, first;
  int count;
};

constexpr int kWidth = 720, kPanelHeight = 280;

constexpr size_t kMostDots = 50;
constexpr const char* kTrainColour = "#2e75b6";
constexpr const char* kHeldOutColour = "#c55a11";

Curve::Points drawable(Curve::Points points) {
  std::erase_if(points, [](const auto& point) { return !(std::abs(point.second) < 1e300); });
  return points;
}

// With dots on so many of the last places.
std::string line_through(const Curve::Points& places, const char* colour, size_t dots) {
  if (places.empty()) return {};
  std::string svg =
      fmt::format(R"(<polyline fill="none" stroke="{}" stroke-width="1.5" stroke-linejoin="round" points=")", colour);
  for (const auto& [x, y] : places) svg += fmt::format("{:.1f},{:.1f} ", x, y);
  svg += R"("/>)";
  for (const auto& [x, y] : std::span(places).last(dots)) {
    svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>)", x, y, colour);
  }
  return svg + '\n';
}

// One value against the steps.
std::string panel(const Curve& curve, int top) {
  constexpr int kLeft = 72, kRight = kWidth - 32;
  const int upper = top + 40, lower = top + kPanelHeight - 48;
  std::string svg = fmt::format(R"(<text x="{}" y="{}" font-size="15" font-weight="bold">{}</text>)"
                                "\n",
                                kLeft, upper - 14, xml_text(curve.name));
  const Curve::Points trained = drawable(curve.points), held_out = drawable(curve.held_out);
  Curve::Points all = trained;
  all.insert(all.end(), held_out.begin(), held_out.end());
  if (all.empty()) return svg;
  const auto write_last = [&](const Curve::Points& points, const char* label, const char* colour, int right) {
    if (points.empty()) return;
    svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="end" fill="{}">{}: {:.4g}</text>)"
                       "\n",
                       right, upper - 14, colour, label, points.back().second);
  };
  write_last(trained, held_out.empty() ? "last" : "train, last", kTrainColour,
             held_out.empty() ? kRight : kRight - 160);
  write_last(held_out, "held out, last", kHeldOutColour, kRight);

  const auto [least, most] = std::ranges::minmax(all, {}, &std::pair<double, double>::second);
  const bool is_logarithmic = least.second > 0 && most.second > 100 * least.second;
  const auto height = [&](double value) { return is_logarithmic ? std::log10(value) : value; };
  const Axis x(0, curve.points.back().first, 1, kLeft, kRight);
  const Axis y(height(least.second), height(most.second), is_logarithmic ? 1 : 0, lower, upper);
  for (int i = 0; i <= y.count; ++i) {
    const double value = y.tick_value(i);
    svg += fmt::format(
        R"(<path d="M{} {:.1f}H{}" stroke="#ddd"/><text x="{}" y="{:.1f}" text-anchor="end">{:.6g}</text>)"
        "\n",
        kLeft, y.place(value), kRight, kLeft - 8, y.place(value) + 4, is_logarithmic ? std::pow(10, value) : value);
  }
  for (int i = 0; i <= x.count; ++i) {
    svg += fmt::format(
        R"(<path d="M{0:.1f} {1}v5" stroke="#888"/><text x="{0:.1f}" y="{2}" text-anchor="middle">{3:.0f}</text>)"
        "\n",
        x.place(x.tick_value(i)), lower, lower + 19, x.tick_value(i));
  }
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">step</text>)"
                     "\n",
                     (kLeft + kRight) / 2, lower + 37);
  const auto placed = [&](Curve::Points points) {
    for (auto& [step, value] : points) {
      step = x.place(step);
      value = y.place(height(value));
    }
    return points;
  };
  return svg + line_through(placed(trained), kTrainColour, 1) +
         line_through(placed(held_out), kHeldOutColour, held_out.size() <= kMostDots ? held_out.size() : 1);
}

}  // namespace

std::string curves_to_svg(const std::vector<Curve>& curves) {
  std::string svg =
      fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                  R"(font-family="sans-serif" font-size="12" fill="#333">)"
                  "\n"
                  R"(<rect width="100%" height="100%" fill="#fff"/>)"
                  "\n",
                  kWidth, kPanelHeight * curves.size());
  for (size_t i = 0; i < curves.size(); ++i) svg += panel(curves[i], kPanelHeight * static_cast<int>(i));
  return svg + "</svg>\n";
}

}  // namespace backflow
