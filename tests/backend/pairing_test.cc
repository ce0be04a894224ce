// The MTP layer's input, and the hidden states that are kept for it.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "tests/backend/mixer_case.h"
#include "tests/backend/models.h"
#include "tests/backend/reference.h"
#include "tests/backend/test_matrix.h"

namespace qwick::checks {
namespace {

void check_pairing(const ModelConfig& config, WeightFormat format, const std::vector<Script>& scripts) {
  const int size = config.hidden_size;
  MatrixStore store(16);
  const StoredMatrix table = store.draw(format, config.vocab_size, size);
  Random random(17);
  const PairingTensors tensors{{size, table.parts[0].decode()},
                               random.normals(size, 1, 0.3F),
                               random.normals(size, 1, 0.3F),
                               random.normals(size, 1, 0.3F)};
  for (const Script& script : scripts) {
    const MixerCase mixer(script, PairingReference(config, tensors, script.has_pictures),
                          [&](int count) { return random.table(count, size, 7); });
    StepLimits limits = mixer.limits();
    limits.has_mtp_layer = true;
    const std::string name = fmt::format("pairing {} {} {}", size, format_name(format), script.name);
    on_each_backend(name, config, limits, [&](Rig& rig, Verdict& verdict) {
      Backend& backend = rig.backend();
      const auto embedding = backend.load_matrix(table);
      const auto embedding_norm = backend.load_vector(tensors.embedding_norm);
      const auto final_norm = backend.load_vector(tensors.final_norm);
      const auto hidden_norm = backend.load_vector(tensors.hidden_norm);
      const auto cache = backend.make_hidden_cache();
      backend.poison(*cache);
      const Buffer pairs = rig.make_buffer(2 * size, Precision::kWorking);
      const Buffer zeros = rig.make_buffer(size, Precision::kFull);
      const auto operations = rig.prepare([&] {
        backend.pair_with_previous(*embedding, *rig.residual(), {*embedding_norm, *final_norm, *hidden_norm},
                                   *cache, *pairs, *zeros);
        backend.keep_hidden(*rig.residual(), *final_norm, *cache);
      });
      mixer.play(rig, rig.residual(), pairs, [&](const PlayedStep& step) {
        const int num_rows = step.input.rows;
        rig.poison(num_rows, zeros);
        operations();
        verdict.compare(step.name, rig.read(pairs, num_rows), step.expected);
        verdict.compare(step.name + " out", rig.read(zeros, num_rows), {num_rows, size});
        verdict.compare(step.name + " residual", rig.read(rig.residual(), num_rows), Estimate(step.input));
      });
    });
  }
}

TEST(Pairing, QuickEveryScript) {
  check_pairing(small_hybrid(), WeightFormat::kBf16,
                {mixed(), broken(), taking_back(), snapshots(), copies(), drafting(70, 4)});
}

TEST(Pairing, QuickPictures) {
  check_pairing(small_hybrid(), WeightFormat::kBf16,
                {with_pictures(mixed()), with_pictures(snapshots()), with_pictures(drafting(70, 4))});
}

TEST(Pairing, RingWraps) {
  check_pairing(small_dense(), WeightFormat::kF16,
                {prompts(), rejections(19, 16), drafting(17, 14), many_snapshots(17)});
}

TEST(Pairing, RealShapes) {
  check_pairing(qwen35_35b(), WeightFormat::kBf16, {snapshots(), drafting(300, 2)});
  check_pairing(qwen35_27b(), WeightFormat::kBf16, {copies()});
}

}  // namespace
}  // namespace qwick::checks
