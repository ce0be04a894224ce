#include <webp/decode.h>
#include <webp/demux.h>

#include "media/picture_file.h"

namespace qwick {
namespace {

RowReader decode_frame(FileBytes frame, PixelSize size) {
  const size_t stride = size_t{4} * size.width;
  const std::shared_ptr<uint8_t[]> rgba = std::make_unique_for_overwrite<uint8_t[]>(stride * size.height);
  if (WebPDecodeRGBAInto(frame.data(), frame.size(), rgba.get(), stride * size.height,
                         static_cast<int>(stride)) == nullptr) {
    throw_corrupt("WebP", "its pixels are damaged");
  }
  return [rgba, size, stride, next = rgba.get()](uint8_t* out) mutable {
    lay_over_white(next, size.width, out);
    next += stride;
  };
}

}  // namespace

PictureFile read_webp_header(FileBytes bytes) {
  const WebPData data{bytes.data(), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data), WebPDemuxDelete);
  WebPIterator first;
  if (!file || WebPDemuxGetFrame(file.get(), 1, &first) == 0) {
    throw_corrupt("WebP", "it is cut short, or its header is damaged");
  }
  Layout layout{.frame = {first.width, first.height},
                .canvas = {static_cast<int>(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH)),
                           static_cast<int>(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT))},
                .left = first.x_offset,
                .top = first.y_offset};
  const FileBytes frame(first.fragment.bytes, first.fragment.size);
  WebPDemuxReleaseIterator(&first);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(file.get(), "EXIF", 1, &exif) != 0) {
    layout.orientation = exif_orientation({exif.chunk.bytes, exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return {.layout = layout,
          .decoding_bytes = size_t{9} * layout.frame.area(),  // our RGBA, and libwebp's own with its alpha
          .open = [=](int, const std::stop_token&) { return decode_frame(frame, layout.frame); }};
}

}  // namespace qwick
