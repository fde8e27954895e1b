target_sources(backflow PRIVATE activity.cc check.cc differentiate.cc expand_recurrent.cc naming.cc rename.cc presence.cc sweep.cc)
