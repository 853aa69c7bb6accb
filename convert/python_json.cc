#include "convert/python_json.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tiepoint {
namespace {

using Json = nlohmann::json;

// A file's code units, after its byte order mark.
class Units {
 public:
  explicit Units(std::string_view bytes) : bytes_(bytes) {
    is_big_endian_ = bytes.starts_with("\xfe\xff");
    if (is_big_endian_ || bytes.starts_with("\xff\xfe")) mark_ = width_ = 2;
    if (bytes.starts_with("\xef\xbb\xbf")) mark_ = 3;
  }

  // As UTF-8. A unit of UTF-16 beyond ASCII is escaped, or is '?' so as to keep the positions.
  std::string Text(bool keep_positions) const {
    if (width_ == 1) return std::string(bytes_.substr(mark_));
    std::string text;
    for (size_t at = mark_; at + 1 < bytes_.size(); at += 2) {
      const uint8_t high = bytes_[is_big_endian_ ? at : at + 1];
      const uint8_t low = bytes_[is_big_endian_ ? at + 1 : at];
      if (high == 0 && low < 0x80) {
        text += static_cast<char>(low);
      } else {
        text += keep_positions ? "?" : absl::StrFormat("\\u%02x%02x", high, low);
      }
    }
    return text;
  }

  size_t OffsetOf(size_t position) const { return mark_ + (position * width_); }

  std::string Encode(std::string_view ascii) const {
    std::string bytes(ascii.size() * width_, '\0');
    for (size_t i = 0; i < ascii.size(); ++i) {
      bytes[(i * width_) + (is_big_endian_ ? 1 : 0)] = ascii[i];
    }
    return bytes;
  }

 private:
  std::string_view bytes_;
  size_t mark_ = 0;
  size_t width_ = 1;
  bool is_big_endian_ = false;
};

struct Span {
  std::string_view In(std::string_view text) const { return text.substr(begin, end - begin); }

  size_t begin = 0;
  size_t end = 0;
};

// The first string, punctuation mark or bare word from `at`. It is empty at the end of the text.
Span NextToken(std::string_view text, size_t at) {
  const size_t begin = std::min(text.find_first_not_of(" \t\r\n", at), text.size());
  if (begin == text.size()) return {begin, begin};
  if (text[begin] != '"') {
    return {begin,
            std::clamp(text.find_first_of("{}[],:\" \t\r\n", begin), begin + 1, text.size())};
  }
  size_t end = begin + 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return {begin, std::min(end + 1, text.size())};
}

void ReplaceLoneSurrogates(std::string& text, Span token) {
  // 0xD800 for an escape of the first half of a pair, and 0xDC00 for one of the second.
  const auto half_at = [&](size_t at) {
    uint32_t unit = 0;
    const bool is_escape = at + 6 < token.end && text.compare(at, 2, "\\u") == 0 &&
                           absl::SimpleHexAtoi(text.substr(at + 2, 4), &unit);
    return is_escape ? unit & 0xFC00 : 0;
  };
  for (size_t at = token.begin; at < token.end; ++at) {
    if (text[at] != '\\') continue;
    const uint32_t half = half_at(at);
    if (half == 0xD800 && half_at(at + 6) == 0xDC00) {
      at += 6;
    } else if (half == 0xD800 || half == 0xDC00) {
      text.replace(at + 2, 4, "fffd");
    }
    ++at;
  }
}

// Every token keeps its position.
std::string MakeStrict(std::string text) {
  for (Span token = NextToken(text, 0); token.begin < token.end;
       token = NextToken(text, token.end)) {
    const std::string_view word = token.In(text);
    double number = 0;
    if (word.starts_with('"')) {
      ReplaceLoneSurrogates(text, token);
    } else if (word == "NaN" || word == "Infinity" || word == "-Infinity" ||
               (word.find_first_not_of("0123456789+-.eE") == std::string_view::npos &&
                absl::SimpleAtod(word, &number) && std::isinf(number))) {
      text.replace(token.begin, word.size(), absl::StrCat("0.", std::string(word.size() - 2, '0')));
    }
  }
  return text;
}

// An object or array whose end has not been reached.
struct Container {
  bool is_config = false;
  bool describes_quantization = false;
  std::string key;  // of the member being read
  size_t value_begin = 0;
  std::vector<Span> dtypes;
};

struct DTypePlaces {
  std::map<size_t, size_t> values;  // the ends, by the beginnings
  bool has_own = false;
  size_t last_member_end = 0;
};

// from_pretrained would cast the weights back to the dtype of the config, or of a config in it.
DTypePlaces FindDTypes(std::string_view object) {
  DTypePlaces places;
  std::vector<Container> open;
  Span previous;
  for (Span token = NextToken(object, 0); token.begin < token.end;
       previous = std::exchange(token, NextToken(object, token.end))) {
    const char mark = object[token.begin];
    if (mark == '{' || mark == '[') {
      const std::string key = open.empty() ? "" : open.back().key;
      open.push_back(
          {.is_config = open.empty() || key == "text_config" || key == "vision_config" ||
                        key == "audio_config",
           .describes_quantization = key == "quantization_config" ||
                                     (!open.empty() && open.back().describes_quantization)});
      continue;
    }
    Container& inner = open.back();
    const bool is_top = open.size() == 1;
    if (mark == ':') {
      inner.key = Json::parse(previous.In(object)).get<std::string>();
      inner.value_begin = NextToken(object, token.end).begin;
      inner.is_config |= inner.key == "model_type" || inner.key == "torch_dtype";
    } else if ((mark == ',' || mark == '}') &&
               (inner.key == "dtype" || inner.key == "torch_dtype") &&
               (is_top || object[inner.value_begin] == '"')) {
      inner.dtypes.push_back({inner.value_begin, previous.end});
    }
    if (mark != '}' && mark != ']') continue;
    if (inner.is_config && !inner.describes_quantization) {
      for (const Span& value : inner.dtypes) {
        // A dtype for each module is replaced whole.
        places.values.erase(places.values.lower_bound(value.begin),
                            places.values.lower_bound(value.end));
        places.values[value.begin] = value.end;
      }
    }
    places.has_own = !inner.dtypes.empty();
    places.last_member_end = previous.end;
    if (is_top) break;
    open.pop_back();
  }
  return places;
}

}  // namespace

std::string ToStrictJson(std::string_view bytes) {
  return MakeStrict(Units(bytes).Text(/*keep_positions=*/false));
}

std::optional<std::string> SetConfigDType(std::string_view bytes, std::string_view dtype) {
  const Units units(bytes);
  const std::string text = MakeStrict(units.Text(/*keep_positions=*/true));
  const Span brace = NextToken(text, 0);
  if (brace.In(text) != "{" || !Json::accept(text)) return std::nullopt;
  const DTypePlaces places = FindDTypes(text);
  const std::string value = absl::StrCat("\"", dtype, "\"");
  std::string changed;
  size_t copied = 0;
  const auto replace = [&](Span span, std::string_view with) {
    absl::StrAppend(&changed, bytes.substr(copied, units.OffsetOf(span.begin) - copied),
                    units.Encode(with));
    copied = units.OffsetOf(span.end);
  };
  for (const auto& [begin, end] : places.values) replace({begin, end}, value);
  if (const size_t end = places.last_member_end; !places.has_own) {
    const Span indent = {brace.end, NextToken(text, brace.end).begin};
    replace({end, end},
            absl::StrCat(end == brace.end ? "" : ",", indent.In(text), "\"dtype\": ", value));
  }
  return absl::StrCat(changed, bytes.substr(copied));
}

}  // namespace tiepoint
