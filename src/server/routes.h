#pragma once

// What each POST route makes of its body. These run on workers, and throw for a bad request.

#include <string>

#include "server/field.h"
#include "server/generation.h"
#include "server/served_model.h"

namespace qwick {

ApiJob prepare_completion(const Field& body, const ServedModel& model);
ApiJob prepare_chat_completion(const Field& body, const ServedModel& model);

// These return the reply's body.
std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);

}  // namespace qwick
