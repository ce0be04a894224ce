find_package(OpenSSL REQUIRED COMPONENTS Crypto)
qwick_library(chat qwick_text qwick_media)
target_link_libraries(qwick_chat PRIVATE OpenSSL::Crypto)

# Qwen's own chat templates, as strings in the program.
file(GLOB templates CONFIGURE_DEPENDS templates/*.jinja)
set(definitions "")
foreach(template IN LISTS templates)
  get_filename_component(name ${template} NAME_WE)
  file(READ ${template} source)
  string(APPEND definitions "constexpr const char* ${name} = R\"jinja(${source})jinja\";\n")
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${templates})
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/chat/official_templates.h @ONLY
  CONTENT "#pragma once\nnamespace qwick::official_templates {\n@definitions@}\n")
