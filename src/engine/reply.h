#pragma once

// A request's side of generation: what it has produced, and when it stops. Nothing here knows of steps.

#include <memory>

#include "engine/guide.h"
#include "engine/request.h"
#include "engine/stop_matcher.h"
#include "text/detokenizer.h"

namespace qwick {

struct Vocabulary {
  const Tokenizer* tokenizer = nullptr;  // must outlive the engine; without one, outputs have no text
  std::vector<TokenId> end_tokens;
};

// What requests are checked against and completed from.
struct ModelRules {
  int vocab_size = 0;
  int max_length = 0;
  Vocabulary vocabulary;
  int max_picture_tokens = 0;
};

// A checked request with its defaults filled in, which its choices share.
struct Job {
  // Throws InvalidRequest. `model` must outlive the job.
  Job(Request unchecked, OutputHandler handler, const ModelRules& model);

  Request request;  // its stop tokens are sorted, and its sampling is ready for a back end
  OutputHandler on_output;
  const ModelRules& rules;
  StopMatcher stop_matcher;
  int max_tokens = 0;
  bool is_guided = false;

  bool is_ready() const { return !request.grammar || qwick::is_ready(*request.grammar); }
};

// One choice of a job. It takes the model's results, and sends the job's handler its outputs.
class Reply {
 public:
  // A reply that needs nothing of the model ends here.
  Reply(std::shared_ptr<const Job> job, int choice);

  const Job& job() const { return *job_; }
  int choice() const { return choice_; }
  bool has_ended() const { return has_ended_; }

  const std::vector<TokenId>& prompt() const { return job_->request.prompt; }
  const std::vector<TokenId>& tokens() const { return tokens_; }
  // How many of the prompt's tokens, from the second on, are to be scored.
  int num_scores() const;
  // Goes out with each output.
  Savings& savings() { return savings_; }

  // Takes the prompt's scores in order, and then sampled tokens. After the end, all are dropped. Returns
  // false if the reply goes on from another token than the one drawn.
  bool add(const TokenResult& result);
  // As Guide's. The job must be ready.
  bool may_mask(int num_tokens) const { return guide_ && !has_ended_ && guide_->may_mask(num_tokens); }
  void add_masks(std::span<const TokenId> drafts, int first_logit_row, TokenMasks& masks);
  // Does nothing after the end.
  void end(Finish finish, std::string detail = {});

 private:
  bool add_token(TokenResult result);
  Finish finish_at(TokenId token) const;
  void send(Output output);

  std::shared_ptr<const Job> job_;
  int choice_;
  std::optional<Detokenizer> detokenizer_;
  std::optional<Guide> guide_;
  StopMatcher stop_matcher_;
  std::vector<TokenResult> scores_;  // until the first output
  int num_scored_ = 0;
  std::vector<TokenId> tokens_;
  Savings savings_;
  bool has_ended_ = false;
};

}  // namespace qwick
