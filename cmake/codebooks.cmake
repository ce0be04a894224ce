# Writes quant/codebooks.h under `folder`, from the wheel that requirements/gguf.txt pins.

set(QWICK_GGUF_WHEEL "" CACHE FILEPATH "A copy of the gguf package's wheel, to fetch none")

function(qwick_write_codebooks folder)
  set(pin ${PROJECT_SOURCE_DIR}/requirements/gguf.txt)
  set(script ${PROJECT_SOURCE_DIR}/scripts/write_codebooks.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pin} ${script})
  set(wheel ${QWICK_GGUF_WHEEL})
  if(NOT wheel)
    file(READ ${pin} pin_text)
    string(REGEX MATCH "==([0-9.]+)" ignored "${pin_text}")
    qwick_cache_folder(cache)
    set(wheel ${cache}/gguf-${CMAKE_MATCH_1}-py3-none-any.whl)
    file(LOCK ${wheel}.lock GUARD FUNCTION)
    if(NOT EXISTS ${wheel})
      qwick_build_python(python)
      execute_process(COMMAND ${python} -m pip download --quiet --disable-pip-version-check --no-deps
                      --require-hashes -r ${pin} -d ${cache} COMMAND_ERROR_IS_FATAL ANY)
    endif()
  endif()
  execute_process(COMMAND python3 ${script} ${wheel} ${folder}/quant/codebooks.h COMMAND_ERROR_IS_FATAL ANY)
endfunction()
