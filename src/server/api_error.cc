#include "server/api_error.h"

#include "base/error.h"
#include "server/json_writer.h"

namespace qwick {

ApiError ApiError::in_field(const std::string& field, const std::string& problem) {
  return {400, fmt::format("'{}' {}", field, problem), field};
}

ApiError ApiError::from_current_exception() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const InvalidRequest& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

HttpResponse ApiError::response() const {
  HttpResponse response{.status = status_};
  JsonWriter json(response.body);
  json.begin_object().key("error").begin_object();
  json.key("message").string(what());
  json.key("type").string(status_ < 500 ? "invalid_request_error" : "server_error");
  json.key("param").string_or_null(field_);
  json.key("code").string_or_null(code_);
  json.end_object().end_object();
  return response;
}

}  // namespace qwick
