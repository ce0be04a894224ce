#include "checkpoint/gguf_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "checkpoint/gguf_choice.h"

namespace qwick {
namespace {

// Modules, or tensors that belong to none. The file's names of a numbered block follow "blk.N.".
using Renaming = std::pair<std::string_view, std::string_view>;

constexpr auto kTopNames = std::to_array<Renaming>({
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"rope_divisors", "rope_freqs.weight"},
    {"model.visual.patch_embed.proj", "v.patch_embd"},
    {"model.visual.pos_embed", "v.position_embd"},
    {"model.visual.merger.norm", "v.post_ln"},
    {"model.visual.merger.linear_fc1", "mm.0"},
    {"model.visual.merger.linear_fc2", "mm.2"},
});

constexpr auto kBlockNames = std::to_array<Renaming>({
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_qkvz", "ssm_in"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_ba", "ssm_ba"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.experts.gate_proj", "ffn_gate_exps.weight"},
    {"mlp.experts.up_proj", "ffn_up_exps.weight"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {"mtp.fc", "nextn.eh_proj"},
    {"mtp.pre_fc_norm_embedding", "nextn.enorm"},
    {"mtp.pre_fc_norm_hidden", "nextn.hnorm"},
    {"mtp.norm", "nextn.shared_head_norm"},
    // The vision tower's.
    {"norm1", "ln1"},
    {"attn.qkv", "attn_qkv"},
    {"attn.proj", "attn_out"},
    {"norm2", "ln2"},
    {"mlp.linear_fc1", "ffn_up"},
    {"mlp.linear_fc2", "ffn_down"},
});

// Empty for a name that GGUF has no word for.
std::string rename(std::span<const Renaming> names, const std::string& prefix, std::string_view name) {
  const size_t end = name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
  const auto found = std::ranges::find(names, name.substr(0, end), &Renaming::first);
  return found == names.end() ? "" : fmt::format("{}{}{}", prefix, found->second, name.substr(end));
}

// The converter drops dimensions of 1, or in some versions keeps them.
Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

GgufSource::GgufSource(GgufFile first, int num_layers, CheckpointStorage& storage) : num_layers_(num_layers) {
  shards_.push_back(std::move(first));
  add_further_shards();
  for (const GgufFile& shard : shards_) {
    storage.files.push_back(shard.mapping());
    for (const auto& [name, tensor] : shard.tensors()) {
      if (!untaken_.emplace(name, Entry{&tensor, shard.mapping().get()}).second)
        throw Error("{} holds a second copy of {}", shard.name(), printable(name));
    }
  }
  constexpr const char* kTotal = "split.tensors.count";
  if (const auto total = shards_.front().number(kTotal);
      total && *total != static_cast<double>(untaken_.size()))
    shards_.front().refuse(kTotal,
                           fmt::format("{}, as the shards have: are they of one upload?", untaken_.size()));
}

void GgufSource::add_further_shards() {
  const double count = shards_.front().number("split.count").value_or(0);
  if (!(count > 1)) return;
  const std::vector<std::string> names = gguf_shards(file_name());
  if (static_cast<double>(names.size()) != count) {
    throw Error("{} is one of {} shards, so they must keep their names, such as NAME-00001-of-{:05}.gguf",
                file_name(), count, count);
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (!is_gguf(names[i])) throw Error("{} is missing: the model has {} shards", names[i], names.size());
    const GgufFile& shard = i == 0 ? shards_.front() : shards_.emplace_back(names[i]);
    if (shard.number("split.no") != static_cast<double>(i)) shard.refuse("split.no", std::to_string(i));
  }
}

std::string GgufSource::gguf_name(const std::string& name) const {
  for (const auto& [prefix, own_prefix] :
       {Renaming{"model.layers.", "blk."}, {"model.visual.blocks.", "v.blk."}}) {
    if (!name.starts_with(prefix)) continue;
    const size_t rest = name.find('.', prefix.size()) + 1;
    const std::string block = std::string(own_prefix) + name.substr(prefix.size(), rest - prefix.size());
    // What all but the hybrids call it.
    if (name.ends_with("post_attention_layernorm.weight") &&
        !untaken_.contains(block + "post_attention_norm.weight"))
      return block + "ffn_norm.weight";
    return rename(kBlockNames, block, name.substr(rest));
  }
  if (!name.starts_with("mtp.")) return rename(kTopNames, "", name);
  constexpr std::string_view kLayer = "mtp.layers.0.";
  return rename(kBlockNames, fmt::format("blk.{}.", num_layers_),
                name.substr(name.starts_with(kLayer) ? kLayer.size() : 0));
}

bool GgufSource::holds(const std::string& name, bool /*preferred*/) const {
  const std::string own_name = gguf_name(name);
  return !own_name.empty() && untaken_.contains(own_name);
}

StoredRows GgufSource::take(const std::string& own_name, const Shape& shape) {
  const auto node = untaken_.extract(own_name);
  if (node.empty()) throw Error("{} lacks the tensor {}", file_name(), own_name);
  const auto& [tensor, file] = node.mapped();
  if (squeezed(tensor->shape) != squeezed(shape)) {
    throw Error("{}: {} has shape [{}], but the file's keys call for [{}]", file_name(), own_name,
                fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
  }
  ++taken_.count;
  taken_.bytes += tensor->bytes;
  StoredRows rows = shaped_rows(shape, tensor->format);
  rows.values = file->bytes().data() + tensor->offset;
  rows.file = file;
  return rows;
}

StoredRows GgufSource::matrix(const std::string& name, const Shape& shape, MatrixRole /*role*/) {
  return take(gguf_name(name), shape);
}

std::vector<float> GgufSource::take_finite(const std::string& own_name, const Shape& shape) {
  std::vector<float> values = take(own_name, shape).decode();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    throw Error("{}: {} holds an infinity or a NaN", file_name(), own_name);
  return values;
}

std::vector<float> GgufSource::vector(const std::string& name, const Shape& shape, VectorRole /*role*/) {
  const std::string own_name = gguf_name(name);
  if (own_name != "v.patch_embd.weight") return take_finite(own_name, shape);
  // [width, channel, frame, y, x] is stored as a tensor for each frame.
  const Shape of_frame = {shape[0], shape[1], shape[3], shape[4]};
  const std::array frames = {take_finite(own_name, of_frame), take_finite(own_name + ".1", of_frame)};
  const int64_t plane = shape[3] * shape[4];
  std::vector<float> values;
  for (int64_t first = 0; first < std::ssize(frames[0]); first += plane) {
    for (const auto& frame : frames)
      values.insert(values.end(), frame.begin() + first, frame.begin() + first + plane);
  }
  return values;
}

// A tensor that nothing explains may be part of the computation, but drafts are checked.
TensorTotals GgufSource::account_for_rest() const {
  constexpr std::string_view kBlock = "blk.";
  const std::string prefix = std::string(shards_.front().text("general.architecture")) + ".";
  const double num_blocks = shards_.front().number(prefix + "block_count").value_or(0);
  TensorTotals spare;
  for (const auto& [name, entry] : untaken_) {
    int block = -1;
    if (name.starts_with(kBlock))
      std::from_chars(name.data() + kBlock.size(), name.data() + name.size(), block);
    if (block < num_layers_ || !(block < num_blocks))
      throw Error("{}: its keys do not explain the tensor {}", file_name(), printable(name));
    ++spare.count;
    spare.bytes += entry.tensor->bytes;
  }
  return spare;
}

}  // namespace qwick
