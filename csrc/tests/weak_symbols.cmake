# The linker keeps any one copy of a weak function. If it kept one that was compiled for AVX under a
# shared name, older processors would crash. So each must carry the name of its instruction set.
execute_process(COMMAND ${NM} ${OBJECTS} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "${SET}")
  message(FATAL_ERROR "found no symbol of ${SET} in ${OBJECTS}")
endif()
string(REGEX MATCHALL " W [^\n]+" weak "${symbols}")
list(FILTER weak EXCLUDE REGEX "${SET}|__clang_call_terminate")
if(weak)
  message(FATAL_ERROR "weak symbols outside the ${SET} namespace: ${weak}")
endif()
