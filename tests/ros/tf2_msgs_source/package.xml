<package format="3">
  <name>tf2_msgs</name>
  <version>0.0.0</version>
  <description>The one message of tf2_msgs that the tests need, since no wheel has it</description>
  <maintainer email="maintainers@citynav.invalid">The citynav maintainers</maintainer>
  <license>MIT</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
</package>
