"""Each test rebuilds the layout of a published data set, with a few images."""

from layouts import MASK, advice, classes, listed, notes, numbers, refusal, splits, tags, write, write_table

N = range(12)


def test_ham10000_takes_its_labels_and_lesions_from_the_table(tmp_path):
    write(tmp_path, [f"HAM10000_images_part_{1 + i % 2}/ISIC_{i:07}.jpg" for i in N])
    rows = [f"HAM_{i // 2},ISIC_{i:07},{('nv', 'mel')[i // 6]},histo,50.0" for i in N]
    write_table(tmp_path / "HAM10000_metadata.csv", "lesion_id,image_id,dx,dx_type,age", *rows)
    listing = listed(tmp_path)
    assert (classes(listing), len({item.group for item in listing.items})) == (["mel", "nv"], 6)
    assert "no column diagnosis" in refusal(tmp_path, "data.label_column=diagnosis")


def test_isic_2019_has_one_hot_labels_and_its_lesions_in_another_table(tmp_path):
    write(tmp_path, [f"ISIC_2019_Training_Input/ISIC_{i:07}.jpg" for i in N])
    truth = [f"ISIC_{i:07},{1.0 - i // 6},{float(i // 6)},0.0" for i in N]
    write_table(tmp_path / "ISIC_2019_Training_GroundTruth.csv", "image,MEL,NV,UNK", *truth)
    metadata = [f"ISIC_{i:07},{('male', 'female')[i % 2]},L{i // 2}" for i in N]
    write_table(tmp_path / "ISIC_2019_Training_Metadata.csv", "image,sex,lesion_id", *metadata)
    listing = listed(tmp_path)
    assert (classes(listing), listing.items[3].group) == (["MEL", "NV"], "L1")


def test_dogs_vs_cats_has_its_labels_in_the_file_names(tmp_path):
    write(tmp_path, [f"train/{('cat', 'dog')[i % 2]}.{i}.jpg" for i in N] + [f"test1/{i}.jpg" for i in N])
    write_table(tmp_path / "sampleSubmission.csv", "id,label", *(f"{i},0" for i in N))
    listing = listed(tmp_path)
    assert (classes(listing), len(listing.items)) == (["cat", "dog"], 12)
    assert "file names" in notes(listing)


def test_cub_200_is_read_by_its_folders(tmp_path):
    names = [f"00{1 + i // 6}.{('Albatross', 'Auklet')[i // 6]}/Bird_{i:04}.jpg" for i in N]
    write(tmp_path / "CUB_200_2011/images", names)
    write_table(tmp_path / "CUB_200_2011/images.txt", *(f"{i + 1} {names[i]}" for i in N))
    write_table(tmp_path / "CUB_200_2011/image_class_labels.txt", *(f"{i + 1} {1 + i // 6}" for i in N))
    write_table(tmp_path / "CUB_200_2011/train_test_split.txt", *(f"{i + 1} {i % 2}" for i in N))
    assert classes(listed(tmp_path)) == ["001.Albatross", "002.Auklet"]


def test_stanford_cars_has_labels_that_are_not_read(tmp_path):
    write(tmp_path, [f"cars_{split}/{i:05}.jpg" for split in ("train", "test") for i in N])
    write(tmp_path, ["devkit/cars_train_annos.mat"], b"MATLAB 5.0")
    assert "does not read MATLAB. Save the labels as a CSV" in refusal(tmp_path)


def test_oxford_pets_has_trimaps_and_lists_of_splits(tmp_path):
    stems = [f"{('Abyssinian', 'basset_hound')[i // 6]}_{i}" for i in N]
    write(tmp_path, [f"images/{stem}.jpg" for stem in stems])
    write(tmp_path, [f"annotations/trimaps/{stem}.png" for stem in stems], MASK)
    rows = [f"{stems[i]} {1 + i // 6} {1 + i // 6} 1" for i in N]
    write_table(tmp_path / "annotations/list.txt", "#Image CLASS-ID SPECIES BREED ID", "#ID: 1:37 Class ids", *rows)
    write_table(tmp_path / "annotations/trainval.txt", *rows[::2])
    write_table(tmp_path / "annotations/test.txt", *rows[1::2])
    listing = listed(tmp_path)
    assert (classes(listing), len(listing.items)) == (["Abyssinian", "basset_hound"], 12)
    published = listed(tmp_path, *advice(notes(listing))[0])
    assert (classes(published), splits(published)) == (["1", "2"], {"train", "test"})


def test_tiny_imagenet_labels_its_validation_images_in_a_list(tmp_path):
    for wnid in ("n01443537", "n01629819"):
        write(tmp_path, [f"train/{wnid}/images/{wnid}_{i}.JPEG" for i in N])
        write_table(tmp_path / f"train/{wnid}/{wnid}_boxes.txt", *(f"{wnid}_{i}.JPEG\t0\t{i % 2}\t63\t58" for i in N))
    write(tmp_path, [f"{split}/images/{split}_{i}.JPEG" for split in ("val", "test") for i in N])
    rows = [f"val_{i}.JPEG\t{('n01443537', 'n01629819')[i % 2]}\t0\t{i}\t44\t62" for i in N]
    write_table(tmp_path / "val/val_annotations.txt", *rows)
    write_table(tmp_path / "words.txt", "n01443537\tgoldfish", "n01629819\tsalamander")
    listing = listed(tmp_path)
    assert (len(classes(listing)), splits(listing), len(listing.items)) == (2, {"train", "val"}, 36)


def test_food_101_offers_its_lists_of_splits(tmp_path):
    names = [f"{('apple_pie', 'waffles')[i // 6]}/{100 + i}" for i in N]
    write(tmp_path, [f"images/{name}.jpg" for name in names])
    write_table(tmp_path / "meta/train.txt", *names[::2])
    write_table(tmp_path / "meta/test.txt", *names[1::2])
    write_table(tmp_path / "meta/labels.txt", "Apple pie", "Waffles")
    listing = listed(tmp_path)
    published = listed(tmp_path, *advice(notes(listing))[0])
    assert (splits(listing), splits(published)) == ({None}, {"train", "test"})
    assert classes(listing) == classes(published) == ["apple_pie", "waffles"]


def test_gtsrb_labels_its_test_images_in_a_table(tmp_path):
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
    for kind in (0, 1):
        folder = tmp_path / f"GTSRB/Final_Training/Images/{kind:05}"
        write(folder, [f"00000_{i:05}.ppm" for i in N])
        write_table(folder / f"GT-{kind:05}.csv", header, *(f"00000_{i:05}.ppm;30;30;5;5;25;25;{kind}" for i in N))
    write(tmp_path, [f"GTSRB/Final_Test/Images/{i:05}.ppm" for i in N])
    write_table(tmp_path / "GT-final_test.csv", header, *(f"{i:05}.ppm;53;54;6;5;48;49;{i % 2}" for i in N))
    listing = listed(tmp_path)
    assert (classes(listing), splits(listing), len(listing.items)) == (["00000", "00001"], {"train", "test"}, 36)


def test_chexpert_has_uncertain_findings_but_a_certain_one_can_be_learnt(tmp_path):
    for split, first in (("train", 0), ("valid", 50)):
        paths = [f"{split}/patient{first + i // 2:05}/study{1 + i % 2}/view1_frontal.jpg" for i in N]
        write(tmp_path, paths)
        rows = [f"CheXpert-v1.0-small/{paths[i]},Male,{60 + i},{i // 6}.0,{('1.0', '', '-1.0')[i % 3]}" for i in N]
        write_table(tmp_path / f"{split}.csv", "Path,Sex,Age,Pleural Effusion,Edema", *rows)
    assert ['data.label_column=["Pleural Effusion", "Edema"]'] in advice(refusal(tmp_path))
    message = refusal(tmp_path, "data.task=multilabel")
    assert "train.csv: line 4: Edema is '-1.0'" in message
    assert list(tags(listed(tmp_path, *advice(message)[0])).values())[5:7] == [[], ["Pleural Effusion"]]
    listing = listed(tmp_path, "data.label_column=Pleural Effusion")
    assert (classes(listing), splits(listing)) == (["0.0", "1.0"], {"train", "val"})
    assert len({item.group for item in listing.items}) == 12


def test_aptos_has_an_unlabelled_test_table_and_a_submission(tmp_path):
    write(tmp_path, [f"train_images/a{i:03}f.png" for i in N] + [f"test_images/b{i:03}f.png" for i in N])
    write_table(tmp_path / "train.csv", "id_code,diagnosis", *(f"a{i:03}f,{i % 3}" for i in N))
    write_table(tmp_path / "test.csv", "id_code", *(f"b{i:03}f" for i in N))
    write_table(tmp_path / "sample_submission.csv", "id_code,diagnosis", *(f"b{i:03}f,0" for i in N))
    listing = listed(tmp_path)
    assert (classes(listing), len(listing.items)) == (["0", "1", "2"], 12)


def test_mvtec_ad_has_no_defects_to_train_on(tmp_path):
    write(tmp_path, [f"{folder}/{i:03}.png" for folder in ("train/good", "test/good", "test/broken") for i in N])
    write(tmp_path, [f"ground_truth/broken/{i:03}_mask.png" for i in N], MASK)
    assert "anomaly detection does, and a classifier" in refusal(tmp_path)
    assert classes(listed(tmp_path / "test")) == ["broken", "good"]


def test_imagenette_has_a_table_that_restates_its_folders(tmp_path):
    rows = [(f"{('train', 'val')[i % 3 == 0]}/n0{i // 6}/{i}.JPEG", f"n0{i // 6}", f"n0{i % 2}", i % 3 == 0) for i in N]
    write(tmp_path, [row[0] for row in rows])
    lines = [",".join(map(str, row)) for row in rows]
    write_table(tmp_path / "noisy_imagenette.csv", "path,noisy_labels_0,noisy_labels_50,is_valid", *lines)
    for overrides, column in (([], 1), (["data.label_column=noisy_labels_50"], 2)):
        found = {(item.name, item.label, item.split == "val") for item in listed(tmp_path, *overrides).items}
        assert found == {(row[0], row[column], row[3]) for row in rows}


def test_plantvillage_has_each_photo_in_three_forms(tmp_path):
    kinds = ("Apple___healthy", "Apple___Black_rot")
    write(tmp_path, [f"{form}/{kinds[i % 2]}/{i}___RS_HL.JPG" for form in ("color", "grayscale") for i in N])
    assert "Name the folder that holds the classes" in refusal(tmp_path)
    assert len(classes(listed(tmp_path, "data.exclude=grayscale"))) == 2


def test_cassava_keeps_its_images_twice(tmp_path):
    write(tmp_path, [f"train_images/{1000 + i}.jpg" for i in N] + ["test_images/2216849948.jpg"])
    write(tmp_path, ["train_tfrecords/ld_train00.tfrec", "label_num_to_disease_map.json"], b"{}")
    write_table(tmp_path / "train.csv", "image_id,label", *(f"{1000 + i}.jpg,{i % 3}" for i in N))
    assert classes(listed(tmp_path)) == ["0", "1", "2"]


def test_eurosat_has_tables_that_agree_with_its_folders(tmp_path):
    kinds = ("Forest", "River")
    write(tmp_path, [f"{kinds[i % 2]}/{kinds[i % 2]}_{i}.jpg" for i in N])
    for split, indices in (("train", N[:6]), ("validation", N[6:9]), ("test", N[9:])):
        rows = [f"{i},{kinds[i % 2]}/{kinds[i % 2]}_{i}.jpg,{i % 2},{kinds[i % 2]}" for i in indices]
        write_table(tmp_path / f"{split}.csv", ",Filename,Label,ClassName", *rows)
    listing = listed(tmp_path)
    assert (classes(listing), splits(listing)) == (["0", "1"], {"train", "val", "test"})


def test_utkface_has_several_labels_in_each_name(tmp_path):
    write(tmp_path, [f"UTKFace/{20 + 3 * i}_{i % 2}_{i % 3}_2017011617{i:07}.jpg.chip.jpg" for i in range(15)])
    found = [classes(listed(tmp_path, *choice)) for choice in advice(refusal(tmp_path))]
    assert found == [["0", "1"], ["0", "1", "2"]]
    age = r"data.label_pattern=^(\d+)_"
    assert numbers(listed(tmp_path, age, *advice(refusal(tmp_path, age))[0])) == list(range(20, 65, 3))


def test_planet_has_lists_of_tags(tmp_path):
    cells = ["clear primary", "agriculture clear primary", "agriculture clear primary water", "cloudy", "haze primary"]
    write(tmp_path, [f"train-jpg/train_{i}.jpg" for i in N])
    write_table(tmp_path / "train_v2.csv", "image_name,tags", *(f"train_{i},{cells[i % 4]}" for i in N))
    as_tags, as_classes = (listed(tmp_path, *choice) for choice in advice(refusal(tmp_path)))
    assert tags(as_tags)["train-jpg/train_1.jpg"] == ["agriculture", "clear", "primary"]
    assert classes(as_classes) == sorted(cells[:4])


def test_state_farm_groups_by_driver(tmp_path):
    write(tmp_path, [f"imgs/train/c{i % 2}/img_{i}.jpg" for i in N] + [f"imgs/test/img_{50 + i}.jpg" for i in N])
    rows = [f"p{i // 4:03},c{i % 2},img_{i}.jpg" for i in N]
    write_table(tmp_path / "driver_imgs_list.csv", "subject,classname,img", *rows)
    assert {item.group for item in listed(tmp_path).items} == {"p000", "p001", "p002"}


def test_chestx_ray14_has_tags_in_an_unusual_column(tmp_path):
    write(tmp_path, [f"images_00{i % 2}/images/{i:08}_000.png" for i in N])
    rows = [f"{i:08}_000.png,{('Mass|Edema', 'No Finding', 'Edema')[i % 3]},{i % 2}" for i in N]
    write_table(tmp_path / "Data_Entry_2017.csv", "Image Index,Finding Labels,Follow-up #", *rows)
    assert list(tags(listed(tmp_path)).values())[:3] == [["Edema", "Mass"], ["No Finding"], ["Edema"]]


def test_celeba_has_no_name_for_its_image_column(tmp_path):
    write(tmp_path, [f"img_align_celeba/{i:06}.jpg" for i in N])
    rows = [f"{i:06}.jpg {(-1, 1)[i % 2]:2} {(-1, 1)[i // 4 % 2]:2}" for i in N]
    write_table(tmp_path / "list_attr_celeba.txt", "12", "Male Young", *rows)
    assert list(tags(listed(tmp_path)).values())[:6] == [[], ["Male"], [], ["Male"], ["Young"], ["Male", "Young"]]
    young = listed(tmp_path, "data.label_column=Young")
    assert [item.label for item in young.items] == ["-1"] * 4 + ["1"] * 4 + ["-1"] * 4


def test_plant_pathology_2021_has_tags_with_spaces_between_them(tmp_path):
    cells = ["healthy", "scab frog_eye_leaf_spot", "scab", "frog_eye_leaf_spot"]
    write(tmp_path, [f"train_images/a{i}.jpg" for i in N] + ["test_images/b.jpg"])
    write_table(tmp_path / "train.csv", "image,labels", *(f"a{i}.jpg,{cells[i % 4]}" for i in N))
    write_table(tmp_path / "sample_submission.csv", "image,labels", "b.jpg,healthy")
    found = tags(listed(tmp_path, *advice(refusal(tmp_path))[0]))
    assert (len(found), found["train_images/a1.jpg"]) == (12, ["frog_eye_leaf_spot", "scab"])


def test_pascal_voc_has_tags_called_person_and_train(tmp_path):
    write(tmp_path, [f"JPEGImages/{i:06}.jpg" for i in N])
    rows = [f"{i:06}.jpg,{i % 2},{i // 6},{i // 2 % 2},{int(i > 8)}" for i in N]
    write_table(tmp_path / "voc.csv", "file,cat,dog,person,train", *rows)
    as_tag, as_split = (listed(tmp_path, *choice) for choice in advice(refusal(tmp_path))[-2:])
    assert (as_tag.class_order, splits(as_tag)) == (["cat", "dog", "person", "train"], {None})
    assert (as_split.class_order, splits(as_split)) == (["cat", "dog", "person"], {"train", "test"})


def test_rsna_bone_age_has_whole_months_beside_a_flag(tmp_path):
    write(tmp_path, [f"boneage-training-dataset/{1377 + i}.png" for i in range(30)])
    rows = [f"{1377 + i},{100 + i % 15},{i % 2 == 0}" for i in range(30)]
    write_table(tmp_path / "boneage-training-dataset.csv", "id,boneage,male", *rows)
    write(tmp_path, [f"boneage-test-dataset/{4360 + i}.png" for i in range(30)])
    write_table(tmp_path / "boneage-test-dataset.csv", "id,male", *(f"{4360 + i},{i % 2}" for i in range(30)))
    column = advice(refusal(tmp_path))[0]
    assert advice(refusal(tmp_path, *column))[0] == ["data.task=regression"]
    listing = listed(tmp_path, "data.task=regression")
    assert (numbers(listing), listing.settings["label_column"]) == ([*range(100, 115)] * 2, "boneage")


def test_pawpularity_has_many_flags_beside_its_target(tmp_path):
    scores = [1, 100, *(20 + i % 40 for i in range(98))]
    write(tmp_path, [f"train/a{i}f.jpg" for i in range(100)] + [f"test/b{i}f.jpg" for i in N])
    header = "Id,Subject Focus,Eyes,Face,Near,Action,Accessory,Group,Collage,Human,Occlusion,Info,Blur"
    flags = [",".join(f"{i * 41:012b}") for i in range(100)]
    write_table(tmp_path / "train.csv", f"{header},Pawpularity", *(f"a{i}f,{flags[i]},{scores[i]}" for i in range(100)))
    write_table(tmp_path / "test.csv", header, *(f"b{i}f,{flags[i]}" for i in N))
    column = advice(refusal(tmp_path))[0]
    assert column == ["data.label_column=Pawpularity"]
    assert numbers(listed(tmp_path, *column, *advice(refusal(tmp_path, *column))[0])) == scores
    assert numbers(listed(tmp_path, "data.task=regression")) == scores
