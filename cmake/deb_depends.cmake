# Run by cpack. Its own search for dependencies takes in every file, so the module that only mpirun loads would make
# everyone install Open MPI.
if(CPACK_GENERATOR STREQUAL DEB)
  file(WRITE ${CPACK_BACKFLOW_BUILD}/debian/control "") # dpkg-shlibdeps wants one.
  execute_process(COMMAND dpkg-shlibdeps --ignore-missing-info -O backflow libbackflow.so
                  WORKING_DIRECTORY ${CPACK_BACKFLOW_BUILD} OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${found}")
endif()
