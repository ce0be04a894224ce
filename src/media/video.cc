#include "media/video.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <optional>

#include "media/child_process.h"
#include "media/resizer.h"
#include "media/target_size.h"

namespace qwick {
namespace {

// Containers that hold all of their own data. Playlists and the like, which name other files, are not among
// them, and no protocol of the network is allowed.
constexpr const char* kContainers = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif";
constexpr const char* kProbedFields =
    "library_version=name,major:packet=pts_time,dts_time,flags:stream_side_data=displaymatrix:"
    "stream=width,height,avg_frame_rate,r_frame_rate";
constexpr const char* kFirstVideoStream = "V:0";  // which is not cover art

std::vector<std::string> command(const char* program, std::initializer_list<std::string> before_input,
                                 std::initializer_list<std::string> after_input) {
  std::vector<std::string> words = {program, "-loglevel", "error"};
  words.insert(words.end(), {"-protocol_whitelist", "file", "-format_whitelist", kContainers});
  words.insert(words.end(), {"-max_pixels", std::to_string(kMaxFramePixels)});
  words.insert(words.end(), {"-fflags", "+discardcorrupt"});  // such as the last frame of a broken-off file
  words.insert(words.end(), before_input);
  words.insert(words.end(), {"-i", ChildProcess::kInputPath});
  words.insert(words.end(), after_input);
  return words;
}

// Gives the program's first complaint as the cause, without its addresses in memory.
[[noreturn]] void throw_unreadable(const ChildProcess& process, std::string_view otherwise) {
  std::string_view line = process.complaints();
  if (line.find("not on whitelist") != std::string_view::npos) {
    throw InvalidRequest("the video must be MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF");
  }
  line = line.substr(0, line.find('\n'));
  while (line.starts_with('[') && line.find("] ") != std::string_view::npos)
    line.remove_prefix(line.find("] ") + 2);
  if (const std::string path = fmt::format("{}: ", ChildProcess::kInputPath); line.starts_with(path)) {
    line.remove_prefix(path.size());
  }
  std::string cause(line.empty() ? otherwise : line.substr(0, 200));
  std::erase_if(cause, [](unsigned char letter) { return letter < ' ' || letter > '~'; });
  throw InvalidRequest("the video is corrupt or cannot be decoded: {}", cause);
}

// From a line such as "packet|pts=512|flags=K_". Empty if it has none.
std::string_view field(std::string_view line, std::string_view key_and_sign) {
  const size_t at = line.find(key_and_sign);
  if (at == std::string_view::npos) return {};
  line.remove_prefix(at + key_and_sign.size());
  return line.substr(0, line.find('|'));
}

template <typename Number>
std::optional<Number> number(std::string_view text) {
  Number value{};
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
  return value;
}

// Of "30000/1001". Nothing unless it is positive.
std::optional<double> ratio(std::string_view text) {
  const double above = number<int>(text).value_or(0);
  const double below = number<int>(text.substr(text.find('/') + 1)).value_or(0);
  return above > 0 && below > 0 ? std::optional(above / below) : std::nullopt;
}

// The matrix takes (x, y) to (ax + cy, bx + dy). ffprobe prints its rows, each after its number.
Orientation display_orientation(std::string_view matrix) {
  double a = 0;
  double b = 0;
  double c = 0;
  double d = 0;
  if (std::sscanf(std::string(matrix).c_str(), "%*[^:]: %lf %lf %*[^:]: %lf %lf", &a, &b, &c, &d) != 4)
    return {};
  if (std::abs(b) > std::abs(a)) return {.flips_x = b < 0, .flips_y = c < 0, .transposes = true};
  return {.flips_x = a < 0, .flips_y = d < 0};
}

void take_line(std::string_view line, VideoFacts& facts, double& last_clock) {
  constexpr double kMaxClockSlipSeconds = 0.5;
  if (line.starts_with("packet|")) {
    if (field(line, "|flags=").find('D') != std::string_view::npos) return;  // an edit has cut it out
    if (facts.starts.size() == kMaxVideoFrames) {
      throw InvalidRequest("the video has more than the limit of {} frames", kMaxVideoFrames);
    }
    const std::optional<double> start = number<double>(field(line, "|pts_time="));
    // The clock starts again in a file that was joined from parts.
    const double clock = number<double>(field(line, "|dts_time=")).value_or(last_clock);
    facts.has_times = facts.has_times && start && clock > last_clock - kMaxClockSlipSeconds;
    last_clock = clock;
    facts.starts.push_back(start.value_or(0));
  } else if (line.starts_with("stream|")) {
    facts.layout.canvas = facts.layout.frame = {number<int>(field(line, "|width=")).value_or(0),
                                                number<int>(field(line, "|height=")).value_or(0)};
    facts.rate = ratio(field(line, "|avg_frame_rate="))
                     .value_or(ratio(field(line, "|r_frame_rate=")).value_or(facts.rate));
  } else if (line.starts_with("library_version|name=libavformat|")) {
    facts.library_version = number<int>(field(line, "|major=")).value_or(0);
  }
  if (const std::string_view matrix = field(line, "displaymatrix="); !matrix.empty()) {
    facts.layout.orientation = display_orientation(matrix);
  }
}

// An expression of ffmpeg's for values[selected_n - first]. It is a tree, as the parser limits depth.
std::string look_up(std::span<const double> values, size_t first = 0) {
  if (values.size() == 1) return fmt::format("{:.6f}", values[0]);
  const size_t half = values.size() / 2;
  return fmt::format("if(lt(selected_n,{}),{},{})", first + half, look_up(values.first(half), first),
                     look_up(values.subspan(half), first + half));
}

// A filter that passes the first frame to reach each of these. They are found by their times where there are
// any, so that a frame which cannot be decoded shifts no other.
std::string select_filter(const VideoFacts& facts, const std::vector<int>& indices) {
  std::vector<double> thresholds;
  for (const int index : indices) {
    const double before = index == 0 ? facts.starts[0] - 1 : facts.starts[index - 1];
    thresholds.push_back(facts.has_times ? (before + facts.starts[index]) / 2 : index);
  }
  return fmt::format("select='gte({},{})'", facts.has_times ? "t" : "n", look_up(thresholds));
}

}  // namespace

Video::Video(std::chrono::milliseconds time_limit) : time_limit_(time_limit) {
  std::string name = std::filesystem::temp_directory_path() / "qwick-XXXXXX";
  file_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
  if (!file_) throw Error("cannot make a temporary file for the video: {}", std::strerror(errno));
  unlink(name.c_str());
}

void Video::append(std::string_view bytes) {
  file_bytes_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file_.get(), bytes.data(), bytes.size()));
    if (count < 0) throw Error("cannot write the video to a temporary file: {}", std::strerror(errno));
    bytes.remove_prefix(count);
  }
}

void Video::probe(MediaGates& gates, const std::stop_token& stop) {
  const Gate::Share turn = gates.probes.wait_for(1, stop);
  ChildProcess ffprobe(
      command("ffprobe", {},
              {"-select_streams", kFirstVideoStream, "-of", "compact", "-show_entries", kProbedFields}),
      file_, time_limit_, stop);
  double last_clock = -1e12;
  std::string text;
  std::vector<char> buffer(size_t{64} << 10);
  while (const size_t count = ffprobe.read(buffer)) {
    text.append(buffer.data(), count);
    size_t start = 0;
    for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
      take_line(std::string_view(text).substr(start, end - start), facts_, last_clock);
    }
    text.erase(0, start);
  }
  if (!ffprobe.has_succeeded()) throw_unreadable(ffprobe, "ffprobe failed");

  const PixelSize size = facts_.layout.frame;
  if (size.area() > kMaxFramePixels || std::max(size.width, size.height) > kMaxPictureSide) {
    throw InvalidRequest("the video is {} x {} pixels, over the limit of {} a side and {} million in all",
                         size.width, size.height, kMaxPictureSide, kMaxFramePixels / 1'000'000);
  }
  if (facts_.starts.empty() || size.width < 1 || size.height < 1) {
    throw_unreadable(ffprobe, "it has no frames");
  }
  facts_.layout = pad_strip(facts_.layout);
  std::ranges::sort(facts_.starts);
  for (size_t i = 0; !facts_.has_times && i < facts_.starts.size(); ++i) {
    facts_.starts[i] = static_cast<double>(i) / facts_.rate;
  }
}

void Video::decode(const std::vector<int>& indices, PixelSize target, std::span<uint8_t> out,
                   MediaGates& gates, const std::stop_token& stop) const {
  constexpr int kFirstWithFpsMode = 60;  // that of ffmpeg 6
  std::vector<int> distinct;
  std::ranges::unique_copy(indices, std::back_inserter(distinct));
  const PixelSize size = facts_.layout.frame;
  const std::string threads = std::to_string(std::max(gates.num_threads, 2));
  // A screen recording may change its size on the way. The filters then stay, and keep their counts.
  const std::string filters =
      fmt::format("{},scale={}:{}", select_filter(facts_, distinct), size.width, size.height);
  const Gate::Share turn = gates.ffmpeg_runs.wait_for(1, stop);
  ChildProcess ffmpeg(command("ffmpeg",
                              {"-nostdin", "-copyts", "-noautorotate", "-reinit_filter", "0", "-threads",
                               threads, "-filter_threads", "1"},
                              {"-map", fmt::format("0:{}", kFirstVideoStream), "-vf", filters,
                               facts_.library_version >= kFirstWithFpsMode ? "-fps_mode" : "-vsync",
                               "passthrough", "-frames:v", std::to_string(distinct.size()), "-threads", "1",
                               "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1"}),
                      file_, time_limit_, stop);

  const Resizer resizer(facts_.layout, target);
  const size_t frame_bytes = 3 * target.area();
  std::vector<char> frame(3 * size.area());
  const auto open = [&](int /*first_row*/) -> RowReader {
    return [&, next = frame.data()](uint8_t* row) mutable {
      std::memcpy(row, next, size.row_bytes());
      next += size.row_bytes();
    };
  };
  size_t num_decoded = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const std::span<uint8_t> place = out.subspan(i * frame_bytes, frame_bytes);
    if ((i == 0 || indices[i] != indices[i - 1]) && ffmpeg.read(frame) == frame.size()) {
      resizer.run(0, resizer.num_rows(), open, place, stop);
      ++num_decoded;
    } else if (i == 0) {
      throw_unreadable(ffmpeg, "ffmpeg gave no frame");
    } else {
      std::memcpy(place.data(), place.data() - frame_bytes, frame_bytes);
    }
  }
  // A recording that was broken off may lack its very end, for which the frame before stands in.
  const size_t num_missing = distinct.size() - num_decoded;
  if (num_missing > 1 + distinct.size() / 50 || (num_missing > 0 && !ffmpeg.has_succeeded())) {
    throw_unreadable(ffmpeg, fmt::format("ffmpeg gave {} of {} frames", num_decoded, distinct.size()));
  }
}

}  // namespace qwick
