target_sources(backflow PRIVATE activity.cc check.cc differentiate.cc naming.cc rename.cc sweep.cc)
