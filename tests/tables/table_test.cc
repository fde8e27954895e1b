// Reading and writing tables.
#include <backflow/table.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "data/numbers.h"
#include "runtime/file.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace backflow {
namespace {

using namespace std::string_literals;
using Names = std::vector<std::string>;
using test::fails_with;

class Tables : public testing::Test {
 protected:
  Table table(std::string_view text) const { return load_table(scratch.write("t.csv", text)); }
  Tensor read(std::string_view text, std::string_view list) const {
    const Table rows = table(text);
    return encode(rows, fit_encoding(rows, list));
  }

  test::Scratch scratch;
};

std::string utf16(std::u16string_view text) { return {reinterpret_cast<const char*>(text.data()), text.size() * 2}; }

TEST_F(Tables, ReadAlikeHoweverTheyWereSaved) {
  const std::string variants[] = {
      "größe,unit price,kind\n1.5,1200,café\n-2,0.25,tea\n",
      "\xef\xbb\xbfgröße,unit price,kind\r\n1.5,1200,café\r\n-2,0.25,tea",
      "größe,unit price,kind\r1.5,1200,café\r-2,0.25,tea\r\x1a",
      "gr\366\337e,unit price,kind\n1.5,1200,caf\xe9\n-2,0.25,tea\n",
      utf16(u"\ufeffgröße\tunit price\tkind\r\n1.5\t1200\tcafé\r\n-2\t0.25\ttea\r\n"),
      "gro\u0308ße,unit price,kind\n1.5,1200,cafe\u0301\n-2,0.25,tea\n",
      "größe;unit price;kind\n1,5;1.200,0;café\n\u22122;0,250;tea\n",
      "größe;unit price;kind\n1,500;1\u00a0200;café\n-2;0,25;tea\n",
      "sep=|\ngröße|unit price|kind\n+15e-1|1'200|café\n-2|.25|tea\n",
      "\"größe\",\"unit price\",\"kind\"\n\"1,5\",\"1200\",\"café\"\n\"-2\",\"0,25\",\"tea\"\n",
      " GRÖSSE , Unit_Price ,KIND\n 1.5 , \"1,200.00\" , café\n\n,,\n-2, 0.25, tea \n \n",
      "Prices, by size, and kind\n\ngröße,unit price,kind\n1.5,1200,café\n-2,0.25,tea\n",
      "Prices;;\nYear;2024;\n;;\ngröße;unit price;kind\n1,5;1200;café\n-2;0,25;tea\n",
      ",kind,note,unit price,größe\n0,café,\"a, \"\"b\"\"\nc\",1200,1.5\n1,tea,\"Big\" 5\" nail,0.25,-2\n",
      "größe,unit price,kind\n1.5,1200,café,\n-2,0.25,tea,\n",
      "größe,unit price,kind,note\n1.5,1200,café\ngröße,unit price,kind,note\n-2,0.25,tea,x\n",
  };
  for (const std::string& text : variants) {
    EXPECT_EQ(read(text, "größe,unit price"), Tensor::from<float>({2, 2}, {1.5, 1200, -2, 0.25})) << text;
    EXPECT_EQ(table(text).text("kind"), (Names{"café", "tea"})) << text;
  }
  for (const char* text :
       {"x\n1.5\n2\n", "x\n1,5\n2,0\n", "x\n1,5\n2\n", "Lengths\n\nx\n1.5\n2\n", ",x\n0,1.5\n1,2\n"}) {
    EXPECT_EQ(read(text, "x"), Tensor::from<float>({2, 1}, {1.5, 2})) << text;
  }
}

TEST_F(Tables, AreReadInTheEncodingThatIsNamed) {
  const auto cells = [&](std::string_view text, const std::string& encoding) {
    return load_table(scratch.write("t.csv", text), encoding).text("a");
  };
  EXPECT_EQ(cells("a,b\n\x83\x7c,1\n", "SHIFT_JIS"), Names{"ポ"});  // Its second byte is that of a delimiter.
  EXPECT_EQ(cells("a,b\n\xe4\xe0,1\n", "cp1251"), Names{"да"});
  EXPECT_EQ(cells("b,a\n1,x", "CP1258"), Names{"x"});
  EXPECT_EQ(cells(utf16(u"\ufeffsep=;\na;b\né;1\n"), "UTF-16LE"), Names{"é"});
  EXPECT_EQ(cells("\xff\xfe\0\0a\0\0\0\n\0\0\0\xe9\0\0\0"s, "UTF-32"), Names{"é"});
  EXPECT_TRUE(fails_with([&] { cells("a\rx\r\xe9\r", "UTF-8"); }, {"t.csv: line 3 is not UTF-8", "0xe9"}));
  EXPECT_TRUE(fails_with([&] { cells("a\n\x83", "SHIFT_JIS"); }, {"line 2"}));
  EXPECT_TRUE(fails_with([&] { cells("a\n1\n", "klingon"); }, {"no text encoding \"klingon\""}));
}

TEST_F(Tables, KeepTheirCharacters) {
  const std::pair<std::string, std::string> cases[] = {
      {"a\n\x80\x81\x8d\x8f\x90\x9d\x9f", "€\u0081\u008d\u008f\u0090\u009dŸ"},
      {"a;b\n\u037e\u2126\uf900x²;1\n", "\u037e\u2126\uf900x²"},
      {"a\n\u0438\u0306e\u0323\u0302\n", "\u0439\u1ec7"},
      {utf16(u"a\n\U0001f600\n") + '\n', "\U0001f600"},
      {utf16(u"a\n\xd83dé\n"), "\ufffdé"},
      {"a\n" + std::string(100'000, '\xb5') + "x", fmt::format("{:µ>100001}", "x")},
  };
  for (const auto& [text, cell] : cases) EXPECT_EQ(table(text).text("a"), Names{cell});
}

TEST_F(Tables, NamesMatchInAnyLetterCaseAndWithAccentsApart) {
  const Table rows = table("Maße,ΟΔΟΣ,Đơn vị,й,Й,x²,x2,e,é\n1,2,3,4,5,6,7,8,й\n");
  EXPECT_EQ(rows.columns("MASSE,οδος,ĐƠN_VỊ,\u0418\u0306,X²,E\u0301"),
            (Names{"Maße", "ΟΔΟΣ", "Đơn vị", "Й", "x²", "é"}));
  EXPECT_EQ(rows.columns("E*"), Names{"e"});
  EXPECT_TRUE(fails_with([&] { rows.columns("\xe9"); }, {"no column \"\\xe9\""}));
  const Encoding stored{.columns = {"é"}, .classes = {"a", "\u0438\u0306"}};
  EXPECT_EQ(encode(rows, stored), Tensor::from<int32_t>({1}, {1}));
}

TEST_F(Tables, ThreeDecimalsAreSettledByTheOtherCells) {
  const std::pair<const char*, float> cases[] = {
      {"a,b\n1.234,1\n", 1.234F},
      {"a;b\n1.234;0.5\n", 1.234F},
      {"a;b\n1,234;0,5\n", 1.234F},
      {"a;b\n1,234;1\n0,125;1\n", 1.234F},
      {"a;b\n1.234;1\n1.234.567;1\n", 1234},
      {"a,b\n\"1,234\",1\n\"2,000.5\",1\n", 1234},
  };
  for (const auto& [text, first] : cases) EXPECT_EQ(read(text, "a").data<float>()[0], first) << text;
  for (const char* text :
       {"", "-", "1,2,3", "1.2.3", "01.02.2024", "1 2", "--1", "+-1", "1e", "0x10", "inf", "nan", "5%"}) {
    EXPECT_FALSE(data::parse_number(text)) << text;
  }
}

TEST_F(Tables, FaultsHaveTheirCauseRowAndColumn) {
  const std::array<std::string, 3> cases[] = {
      {"Title\n\na,b\n1,2\n,3\n", "a,b", "row 5, column \"a\": the cell is empty"},
      {"a,b\n1,2\n3\n", "a,b", "row 3, column \"b\": the cell is empty"},
      {"a\n1\n\"\"\n2\n", "a", "row 3, column \"a\": the cell is empty"},
      {"a,b\n1,NA\n2,3\n", "b", "row 2, column \"b\": \"NA\" is not a number"},
      {"a,b\n1,x\n", "", "@class"},
      {"a,b\n1,1e39\n", "b", "too large"},
      {"a,b\n\"1,234\",2.5\n", "a", "row 2, column \"a\": \"1,234\" is ambiguous"},
      {"a;b\n1.234;2\n", "a", "1.234 or 1234"},
      {"a\tb\n1.234\t2,5\n", "a", "ambiguous"},
      {"a\n1,234\n5,678\n", "a", "ambiguous"},
      {"a,b\n1,2\n1,5,2\n3,4\n", "a", "row 3 has 3 cells"},
      {"a,b,note\n1,2,\n1,5,2,\n3,4,\n", "a", "row 3 has 4 cells"},
      {"a,b\n1,x\n2,\"y\n3,z\n", "a", "row 3: a quote is opened"},
      {"a,b\n1,x\n2,\"y\n3,\"z\n", "a", "row 3: text follows the quote"},
      {"n,a\nx,1\ny,2\nTotal,3\n", "a", "row 4 starts with \"Total\""},
      {"1.5,2\n3,4\n", "", "no header"},
      {"a,b\n", "a", "no rows"},
      {"a,a,b\n1,2,3\n", "a:b", "both called \"a\""},
      {"width,b\n1,2\n", "widht", "Did you mean \"width\"?"},
      {"a,b\n1,2\n", "b:a", "comes after"},
      {"a,b\n1,2\n", "-c", "no column \"c\""},
      {"a,b\n1,x\n2,\n", "b@class", "row 3, column \"b\": the cell is empty"},
      {"a,b\n1,1\n2,1.0\n", "b@class", "same number"},
      {"a,b\n1,2\n", "a,b@class", "one column"},
      {"PK\x03\x04 xl/workbook.xml", "a", "save the sheet as CSV"},
      {"\x80\x04\x95", "a", "pickle"},
      {"a\n\0\1\2"s, "a", "zero byte"},
  };
  for (const auto& fault : cases) {
    EXPECT_TRUE(fails_with([&] { read(fault[0], fault[1]); }, {"t.csv: ", fault[2]})) << fault[0];
  }
}

TEST_F(Tables, ListsHaveRangesGlobsAndExclusions) {
  const Table rows = table("id,p1,p2,\"w, kg\",t:0,-x\n1,2,3,4,5,6\n");
  const std::pair<const char*, Names> cases[] = {
      {"p2,ID", {"p2", "id"}},
      {"p1:t:0", {"p1", "p2", "w, kg", "t:0"}},
      {"p1..p2, t:0", {"p1", "p2", "t:0"}},
      {":p1", {"id", "p1"}},
      {"w, kg", {"w, kg"}},
      {"\"w, kg\",-x", {"w, kg", "-x"}},
      {"p*,-p1", {"p2"}},
      {"-id,!p?,-t:0:", {"w, kg"}},
  };
  for (const auto& [list, names] : cases) EXPECT_EQ(rows.columns(list), names) << list;
}

TEST_F(Tables, EncodingsComeFromTheTrainingRowsAndSurviveSaving) {
  const Table all = table("a,same,kind\n1,7,10\n5,7,9\n100,8,11\n");
  const Table training = all.take(std::vector<int64_t>{0, 1});
  const Encodings encodings{{"x", fit_encoding(training, "-kind", true)}, {"y", fit_encoding(training, "kind@class")}};
  EXPECT_EQ(encode(all, encodings.at("x")), Tensor::from<float>({3, 2}, {-1, 0, 1, 0, 48.5, 1}));
  EXPECT_EQ(encode(training, encodings.at("y")), Tensor::from<int32_t>({2}, {1, 0}));
  EXPECT_TRUE(fails_with([&] { encode(all, encodings.at("y")); }, {"row 4", "\"11\"", "never saw"}));
  EXPECT_EQ(encode(table("SAME,new,A\n9,x,3\n"), encodings.at("x")), Tensor::from<float>({1, 2}, {0, 2}));

  TensorMap weights;
  store_encodings(encodings, weights);
  EXPECT_EQ(stored_encodings(weights), encodings);
  const auto stored = [&](std::string_view json) {
    weights.begin()->second = Tensor::from({std::ssize(json)}, std::vector<uint8_t>(json.begin(), json.end()));
    return stored_encodings(weights);
  };
  // Every later version must read this.
  const auto first = stored(R"({"version": 1, "blobs": {"x": {"list": "a", "columns": ["a"], "classes": [],
                                                             "mean": [3], "deviation": [2]}}})");
  EXPECT_EQ(encode(training, first.at("x")), Tensor::from<float>({2, 1}, {-1, 1}));
  EXPECT_TRUE(fails_with([&] { stored(R"({"version": 3})"); }, {"version 3"}));
  EXPECT_TRUE(fails_with([&] { stored("{"); }, {"damaged"}));
}

TEST_F(Tables, WrittenTextIsNeverAFormula) {
  const std::string path = scratch.path("out.csv");
  save_table({{"=name", {"=1+1", "-2.5", "a;@b", "say \"é\"\n"}},
              {.name = "v", .numbers = Tensor::from<float>({4, 2}, {0.1F, -1, 2, 3, 4, 5, 6, 7})},
              {.name = "=name", .numbers = Tensor::from<int32_t>({4}, {1, 2, 3, 4})}},
             path);
  EXPECT_EQ(read_file(path),
            "\xef\xbb\xbf'=name,v[0],v[1],'=name_2\n'=1+1,0.1,-1,1\n-2.5,2,3,2\n\"a;'@b\",4,5,3\n\"say "
            "\"\"é\"\"\n\",6,7,4\n");
}

}  // namespace
}  // namespace backflow
